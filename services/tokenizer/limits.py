"""What any request may hold; grammars, tools, sessions and images have their own. docs/api.md has the numbers."""

BODY_BYTES = 16 * 2**20  # an HTTP body or a gRPC message
JSON_DEPTH = 32
JSON_CONTAINERS = 100_000  # arrays and objects
BATCH_SIZE = 2048
SAMPLES = 128
MESSAGES = 8192
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024
STOP_TOKENS = 1024
REQUEST_ID_CHARACTERS = 256
CACHE_SALT_CHARACTERS = 1024
TOP_LOGPROBS = 128
LOGPROB_TOKENS = 128
BIASED_TOKENS = 4096
PROCESSOR_CHARACTERS = 2**16
PRIORITY = 1000
# These two grow if the context could hold more.
TEXT_CHARACTERS = 2**20
DETOKENIZE_TOKENS = 2**18
