"""How much a request may ask for. The manual states each of these."""

_KIB, _MIB = 2**10, 2**20

JSON_BYTES = 8 * _MIB
UPLOAD_BYTES = 128 * _MIB
BODY_PAUSE_SECONDS = 30.0
"""Between two parts of a body."""
SEND_PAUSE_SECONDS = 30.0
"""In which a client takes none of an answer that is waiting for it."""

PROMPT_BYTES_PER_TOKEN = 32
PROMPT_SPARE_BYTES = 64 * _KIB
"""With the first, it bounds the prompts that are worth tokenizing."""
CHOICES = 128
STOP_STRINGS = 16
STOP_LENGTH = 1024
BIASED_TOKENS = 1024
TOP_LOGPROBS = 20
TOOLS = 128
SCHEMA_BYTES = 256 * _KIB
"""Of a response format, and of all tools together."""
SCHEMA_DEPTH = 64
SCHEMA_NODES = 4096
"""Objects and arrays. The time to build a grammar grows with the square of an object's properties."""

TEXTS = 2048
TEXT_LENGTH = 256 * _KIB

AUDIO_SECONDS = 4 * 3600

IMAGES = 10
IMAGE_SIDE = 2048
IMAGE_STEPS = 200
