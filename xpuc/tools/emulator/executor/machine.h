// The records that Python hands to the executor. cffi reads this file too, so it includes nothing.

// A thread's registers are one array of bytes. These are the offsets of its parts.
enum {
    GENERAL_REGISTERS = 0,
    ACCUMULATORS = 16384,
    FLAG_REGISTERS = 17408,
    ADDRESS_REGISTER = 17472,
    CONTROL_REGISTER = 17536,
    REGISTERS_END = 17600,
};

// Buffer n of a launch starts at the address (n + 1) << ADDRESS_SHIFT, so a stray pointer reaches no other.
// Its bindless surface has the handle (n + 1) << HANDLE_SHIFT.
enum { ADDRESS_SHIFT = 40, HANDLE_SHIFT = 6 };

typedef enum { UB, B, UW, W, UD, D, UQ, Q, HF, BF, F, DF } Type;

typedef enum {
    UNKNOWN,
    NOP,
    // Control flow
    GOTO, JOIN, JMPI, CALL, RET, BARRIER, END,
    // Messages
    LOAD, STORE, COMPARE_AND_SWAP, LOAD_2D, STORE_2D, PREFETCH_2D,
    // The matrix unit
    DPAS, DPASW,
    // Arithmetic
    MOV, SEL, CSEL, CMP, ADD, ADD3, MUL, MAD,
    // On integers alone. BFN stands for not, and, or and xor too.
    BFN, SHL, SHR, ASR, ROL, ROR, ADDC, SUBB, MACH, LZD, FBL, CBIT, BFE, BFI1, BFI2, AVG, DP4A,
    // On floats alone
    FRC, RNDD, RNDU, RNDE, RNDZ, INV, LOG, EXP, SQT, RSQT, INVM, RSQTM, MADM,
} Opcode;

// EO is the "early out" of a division or a square root.
typedef enum { NO_CONDITION, EQ, NE, LT, LE, GT, GE, EO } Condition;

typedef enum { NO_PREDICATE, EACH, ANY, ALL } Predication;

typedef enum { NULL_REGISTER, REGISTER, IMMEDIATE, INDIRECT } OperandKind;

// Lane i lies at offset + i / width * vertical + i % width * horizontal, in bytes.
// For INDIRECT, offset + i / width * vertical is the place of a word that says where the lane's row starts.
typedef struct {
    OperandKind kind;
    Type type;
    _Bool negate, absolute;
    uint16_t offset, vertical, width, horizontal;
    int16_t displacement;
    uint8_t immediate[16];
} Operand;

// FLAT takes pointers, and the others offsets. PAYLOAD holds the kernel's arguments.
typedef enum { FLAT, BINDLESS, BINDING_TABLE, LOCAL, SCRATCH, PAYLOAD } Space;

// A load fills `destination`, and a store writes `sources[1]`. The addresses are `sources[0]`.
typedef struct {
    Space space;
    // For BINDLESS the register that holds the handle, and for BINDING_TABLE the buffer.
    uint16_t surface;
    int32_t offset;
    uint8_t element_bytes, register_bytes;
    // Consecutive elements for each lane, and how far apart they lie in the registers.
    uint16_t elements, pitch;
    // The one address is that of a run of words, which are shared among the lanes in turn.
    _Bool is_interleaved;
    // What the address must be a multiple of.
    uint8_t alignment;
    // Of a 2D block. The offsets count elements and rows. A transform puts a column's next rows into its word.
    int16_t x_offset, y_offset;
    _Bool transposes, transforms;
} Message;

typedef struct {
    Opcode opcode;
    uint8_t lanes, first_lane;
    _Bool no_mask, saturate, writes_accumulator;

    Predication predication;
    _Bool inverts_predicate;
    // How many neighbouring lanes ANY and ALL look at.
    uint8_t predicate_group;
    Condition condition;
    // Where the flags that it reads and writes lie among the registers.
    uint16_t flag;

    Operand destination, sources[3];
    // Of BFN: bit (a + 2 b + 4 c) is the result for the bits a, b and c.
    uint8_t truth_table;
    // Of DPAS and DPASW, with the size of an element of each operand.
    uint8_t rows, left_bits, right_bits;
    // Instruction numbers: where a thread goes when it has no lanes left, and where the lanes that jump go.
    int32_t next_join, target;
    Message message;
} Instruction;

// `unknown` has a bit set for each bit of `data` that nothing has written.
typedef struct {
    uint8_t *data, *unknown;
    // It has `size` bytes, and a store must lie within the first `writable`.
    uint64_t size, writable;
} Memory;

typedef struct {
    const Instruction *code;
    uint32_t length, register_bytes, simd_width, group_size, local_bytes, scratch_bytes;
    uint32_t groups[3];
    const Memory *buffers;
    uint32_t buffer_count;
    // The first arguments, which a thread finds in r1, and then the others with the local ids.
    Memory inline_data, payload;
} Launch;

typedef enum {
    NO_FAULT,
    UNKNOWN_INSTRUCTION,
    STORE_OUT_OF_BOUNDS,
    LOAD_OUT_OF_BOUNDS,
    MISALIGNED,
    // The rules of 2D blocks
    SURFACE_BASE, SURFACE_WIDTH, SURFACE_HEIGHT, SURFACE_PITCH, BLOCK_X, BLOCK_SHAPE, PARTIAL_SUBGROUP,
    UNPAIRED,
    RACE,
    DEPENDS_ON_UNWRITTEN,
    BARRIER_SKIPPED,
    ENDLESS,
    NO_HOST_MEMORY,
} FaultKind;

typedef struct {
    FaultKind kind;
    uint32_t instruction, thread, other_thread;
    uint64_t group;
    // Of an access: the bytes from `offset` up to `end`, in a memory of `size`.
    // For MISALIGNED `size` is the alignment, and for a rule of 2D blocks `offset` is the value that breaks it.
    Space space;
    int64_t offset, end;
    uint64_t size;
} Fault;

typedef struct {
    // For each instruction: how often it ran, and how many bytes it loaded or stored.
    uint64_t *executions, *bytes;
    // What stopped the run, and the first load out of bounds, which does not stop it.
    Fault fault, stray_load;
} Report;

// Whether the processor has the vector instructions that the executor is compiled for.
_Bool can_run_here(void);

// Runs the work-groups from `first` up to `end`, counted along x first.
// Setting `*cancelled` ends them soon, with the fault ENDLESS.
void run_groups(const Launch *launch, uint64_t first, uint64_t end, Report *report, const _Bool *cancelled);
