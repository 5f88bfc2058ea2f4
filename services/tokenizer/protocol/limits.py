"""What any request may hold. Sampling options, grammars, tools, sessions and images have limits of their own."""

# An HTTP body or a gRPC message.
BODY_BYTES = 16 * 2**20
JSON_DEPTH = 32
CONTAINERS = 100_000  # arrays and objects, or messages
FIELDS = 400_000
VALUES = 2_200_000  # the tokens of the largest call, and its options
# A call, which may be a batch.
BATCH_SIZE = 2048
CALL_CHARACTERS = 2**25
# A request.
SAMPLES = 128
MESSAGES = 8192
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024
STOP_TOKENS = 1024
REQUEST_ID_CHARACTERS = 256
CACHE_SALT_CHARACTERS = 1024
TOP_LOGPROBS = 128
LOGPROB_TOKENS = 128
PRIORITY = 1000
# These grow if the context could hold more.
CALL_TOKENS = 2**21  # in the prompts of a call
TEXT_TOKENS = 2**19  # to tokenize or detokenize
TEXT_CHARACTERS = 2**20  # in a prompt
CHARACTERS_PER_TOKEN = 16  # how many of those a token of the context stands for
