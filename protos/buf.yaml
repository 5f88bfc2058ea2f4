version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_MESSAGE
    - COMMENT_ENUM
    - COMMENT_FIELD
  except:
    # Services are named for what they are: Inference, Worker.
    - SERVICE_SUFFIX
    # A streaming call and its unary twin take the same request.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
