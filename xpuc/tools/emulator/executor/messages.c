// Loads, stores and atomics, and the checks on them.

#include "thread.h"

// Bytes of one memory, as one lane of a message reaches them.
typedef struct {
    Space space;
    const Memory *memory;
    int64_t offset, end;
} Access;

static Fault fault_of(FaultKind kind, Access access) {
    uint64_t size = kind == STORE_OUT_OF_BOUNDS ? access.memory->writable : access.memory->size;
    return (Fault){.kind = kind, .space = access.space, .offset = access.offset, .end = access.end, .size = size};
}

static const Memory *buffer(const Launch *launch, uint64_t number) {
    static const Memory nowhere;
    return number < launch->buffer_count ? &launch->buffers[number] : &nowhere;
}

static Access resolve(const Thread *thread, const Message *message, int64_t address) {
    const Launch *launch = thread->group->launch;
    address += message->offset;
    Access access = {message->space, .offset = (uint32_t)address};
    switch (message->space) {
    case FLAT: {
        uint64_t nearest = (address + (1ull << (ADDRESS_SHIFT - 1))) >> ADDRESS_SHIFT;
        access.memory = buffer(launch, nearest - 1);
        access.offset = address - (nearest << ADDRESS_SHIFT);
        break;
    }
    case BINDLESS:
        access.memory = buffer(launch, (word_at(thread->registers + message->surface) >> HANDLE_SHIFT) - 1ull);
        break;
    case BINDING_TABLE: access.memory = buffer(launch, message->surface); break;
    case LOCAL:
        access.memory = &thread->group->local;
        // The compiler may set this bit, which the hardware ignores, so that no pointer to local memory is null.
        access.offset &= ~0x10000000;
        break;
    case SCRATCH: access.memory = &thread->scratch; break;
    case PAYLOAD: access.memory = &launch->payload; break;
    }
    access.end = access.offset + message->elements * message->element_bytes;
    return access;
}

static bool may_store(Access access) { return access.offset >= 0 && (uint64_t)access.end <= access.memory->writable; }

static bool is_buffer(Space space) { return space == FLAT || space == BINDLESS || space == BINDING_TABLE; }

enum { NOBODY = 0, SEVERAL = 0xFF };

// Threads run one after another between barriers, so of two that race, the second finds the first's mark.
// `stored` is NULL for a load. Threads may store equal values, and one that changes nothing counts as a load.
static void check_race(const Thread *thread, Access access, int64_t offset, int size, const uint8_t *stored) {
    Group *group = thread->group;
    const uint8_t *unknown = stored ? thread->unknown + (stored - thread->registers) : NULL;
    uint8_t me = thread->number + 1, *writers = group->writers + offset, *readers = group->readers + offset;
    for (int i = 0; i < size; i++) {
        bool changes = stored && (stored[i] != group->local.data[offset + i] || unknown[i] != group->local.unknown[offset + i]);
        uint8_t rival = writers[i] == me || (stored && !changes) ? NOBODY : writers[i];
        if (changes && !rival && readers[i] != me) rival = readers[i];
        if (rival) {
            Fault fault = fault_of(RACE, access);
            fault.other_thread = rival;
            stop(thread, fault);
        }
        if (changes) writers[i] = me;
        else readers[i] = readers[i] == NOBODY || readers[i] == me ? me : SEVERAL;
    }
}

// The size is a constant in each branch, so that no library call is left.
static void copy(uint8_t *to, const uint8_t *from, int size) {
    if (size == 4) memcpy(to, from, 4);
    else if (size == 2) memcpy(to, from, 2);
    else memcpy(to, from, size);
}

// What lies outside the memory is unknown.
static void load(Thread *thread, Access access, int64_t offset, int size, int into) {
    const Memory *memory = access.memory;
    if (offset < 0 || (uint64_t)offset + size > memory->size) {
        Fault *first = &thread->group->report->stray_load;
        if (!first->kind) *first = locate(thread, fault_of(LOAD_OUT_OF_BOUNDS, access));
        memset(thread->unknown + into, 0xFF, size);
        if (offset < 0 || (uint64_t)offset >= memory->size) return;
        size = memory->size - offset;
    }
    if (access.space == LOCAL) check_race(thread, access, offset, size, NULL);
    copy(thread->registers + into, memory->data + offset, size);
    copy(thread->unknown + into, memory->unknown + offset, size);
}

static void store(Thread *thread, Access access, int64_t offset, int size, int from) {
    if (!may_store(access)) stop(thread, fault_of(STORE_OUT_OF_BOUNDS, access));
    if (access.space == LOCAL) check_race(thread, access, offset, size, thread->registers + from);
    if (is_buffer(access.space))
        for (int i = 0; i < size; i++)
            if (thread->unknown[from + i]) stop(thread, fault_of(DEPENDS_ON_UNWRITTEN, access));
    copy(access.memory->data + offset, thread->registers + from, size);
    copy(access.memory->unknown + offset, thread->unknown + from, size);
}

// The operands are the value to expect and, one pitch on, the new one. Other groups may be running.
static void compare_and_swap(Thread *thread, const Instruction *in, Access access, int lane) {
    int from = in->sources[1].offset + 4 * lane, into = in->destination.offset + 4 * lane;
    if (!may_store(access)) stop(thread, fault_of(STORE_OUT_OF_BOUNDS, access));
    if (word_at(access.memory->unknown + access.offset) | word_at(thread->unknown + from) |
        word_at(thread->unknown + from + in->message.pitch))
        stop(thread, fault_of(DEPENDS_ON_UNWRITTEN, access));
    uint32_t old = __sync_val_compare_and_swap((uint32_t *)(access.memory->data + access.offset),
                                               word_at(thread->registers + from),
                                               word_at(thread->registers + from + in->message.pitch));
    if (in->destination.kind) {
        set_word(thread->registers + into, old);
        set_word(thread->unknown + into, 0);
    }
}

// Moves the elements that one address leads to.
static void transfer(Thread *thread, const Instruction *in, Access access, int lane) {
    const Message *message = &in->message;
    int size = message->element_bytes, elements = message->elements;
    int place = (in->opcode == LOAD ? in->destination : in->sources[1]).offset + lane * message->register_bytes;
    if (message->alignment && access.offset % message->alignment) {
        Fault fault = fault_of(MISALIGNED, access);
        fault.size = message->alignment;
        stop(thread, fault);
    }
    if (message->pitch == size) size *= elements, elements = 1;
    for (int64_t offset = access.offset; elements--; offset += size, place += message->pitch) {
        if (in->opcode == STORE) {
            store(thread, access, offset, size, place);
            continue;
        }
        if (size < message->register_bytes) {
            set_word(thread->registers + place, 0);
            set_word(thread->unknown + place, 0);
        }
        load(thread, access, offset, size, place);
    }
}

// dg2's spills, which leave alone the words of lanes that are off.
static uint64_t transfer_interleaved(Thread *thread, const Instruction *in, Mask enabled) {
    Access access = resolve(thread, &in->message, 0);
    uint64_t nbytes = 0;
    for (int word = 0; word < in->message.elements; word++) {
        if (!(enabled >> word % in->lanes & 1)) continue;
        if (in->opcode == LOAD) load(thread, access, access.offset + 4 * word, 4, in->destination.offset + 4 * word);
        else store(thread, access, access.offset + 4 * word, 4, in->sources[1].offset + 4 * word);
        nbytes += 4;
    }
    return nbytes;
}

// A load from an unknown address gives unknown values.
static void forget_lane(Thread *thread, const Instruction *in, int lane) {
    const Message *message = &in->message;
    uint8_t *first = thread->unknown + in->destination.offset + lane * message->register_bytes;
    for (int element = 0; element < message->elements; element++)
        memset(first + element * message->pitch, 0xFF, message->register_bytes);
}

uint64_t send_message(Thread *thread, const Instruction *in, Lanes lanes) {
    const Message *message = &in->message;
    if (message->is_interleaved) return transfer_interleaved(thread, in, lanes.enabled);

    // They are read first, since a load may overwrite its own addresses.
    int64_t addresses[MOST_LANES], unknown[MOST_LANES];
    read_bits(thread, &in->sources[0], in->lanes, addresses);
    read_unknown(thread, &in->sources[0], in->lanes, unknown);
    for (Mask rest = lanes.enabled; rest; rest &= rest - 1) {
        int lane = __builtin_ctz(rest);
        Access access = resolve(thread, message, addresses[lane]);
        if (unknown[lane] || lanes.doubtful >> lane & 1) {
            if (in->opcode != LOAD) stop(thread, fault_of(DEPENDS_ON_UNWRITTEN, access));
            forget_lane(thread, in, lane);
        } else if (in->opcode == COMPARE_AND_SWAP) {
            compare_and_swap(thread, in, access, lane);
        } else {
            transfer(thread, in, access, lane);
        }
    }
    return (uint64_t)__builtin_popcount(lanes.enabled) * message->elements * message->element_bytes;
}

// The register that a 2D message takes in place of addresses. It holds each size less one.
typedef struct {
    uint64_t base;
    uint32_t width, height, pitch;
    int32_t x, y;
    uint8_t columns, rows, blocks;
} Block2D;

static void require(const Thread *thread, bool holds, FaultKind rule, int64_t value) {
    if (!holds) stop(thread, (Fault){.kind = rule, .offset = value});
}

// With its true sizes, and checked against the restrictions of cl_intel_subgroup_2d_block_io.
static Block2D read_block(const Thread *thread, const Instruction *in) {
    Block2D block;
    memcpy(&block, thread->registers + in->sources[0].offset, sizeof block);
    for (size_t at = 0; at < sizeof block; at += 4)
        require(thread, !word_at(thread->unknown + in->sources[0].offset + at), DEPENDS_ON_UNWRITTEN, 0);
    block.width++, block.height++, block.pitch++, block.columns++, block.rows++, block.blocks++;
    block.x += in->message.x_offset, block.y += in->message.y_offset;

    uint32_t size = in->message.element_bytes, most = 1 << 24;
    require(thread, block.base % 64 == 0, SURFACE_BASE, block.base % 64);
    bool is_whole = block.width % 4 == 0 && block.width % size == 0;
    require(thread, block.width >= 64 && block.width <= most && is_whole, SURFACE_WIDTH, (int32_t)block.width);
    require(thread, block.height && block.height <= most, SURFACE_HEIGHT, (int32_t)block.height);
    // The message has 24 bits for the pitch too, though the extension sets it no limit.
    require(thread, block.pitch >= block.width && block.pitch <= most && block.pitch % 16 == 0, SURFACE_PITCH,
            (int32_t)block.pitch);
    require(thread, block.x * size % 4 == 0, BLOCK_X, block.x);
    uint32_t row_bytes = block.blocks * block.columns * size;
    require(thread, row_bytes && row_bytes <= 64 && block.rows && block.rows <= (in->opcode == STORE_2D ? 8 : 32),
            BLOCK_SHAPE, 0);
    return block;
}

static int next_power_of_two(int n) { return n > 1 ? 2 << (31 - __builtin_clz(n - 1)) : 1; }

static int round_up(int n, int step) { return (n + step - 1) / step * step; }

// Blocks lie side by side in memory, and one after another in whole registers, each row padded to a power of two.
// Outside the surface a load gives zeros, and a store does nothing.
uint64_t send_block_2d(Thread *thread, const Instruction *in) {
    const Message *message = &in->message;
    Block2D block = read_block(thread, in);
    int size = message->element_bytes, stacked = message->transforms ? 4 / size : 1;
    int across = next_power_of_two(message->transposes ? block.rows : block.columns);
    int down = message->transposes ? block.columns : round_up(block.rows, stacked);
    int block_bytes = round_up(across * down * size, thread->group->launch->register_bytes);
    int column_step = size * (message->transposes ? across : stacked);
    int start = (in->opcode == LOAD_2D ? in->destination : in->sources[1]).offset;
    if (in->opcode == LOAD_2D) {
        memset(thread->registers + start, 0, block.blocks * block_bytes);
        memset(thread->unknown + start, 0, block.blocks * block_bytes);
    }

    for (int b = 0; b < block.blocks && in->opcode != PREFETCH_2D; b++) {
        int64_t x = (int64_t)block.x + b * block.columns, first = x < 0 ? -x : 0, end = block.width / size - x;
        if (end > block.columns) end = block.columns;
        int run = column_step == size ? end - first : 1;
        for (int row = 0; row < block.rows && first < end; row++) {
            int64_t y = (int64_t)block.y + row;
            if (y < 0 || y >= block.height) continue;
            Access access = resolve(thread, message, block.base + y * block.pitch + (x + first) * size);
            access.end = access.offset + (end - first) * size;
            int in_block = message->transposes ? row : row / stacked * across * stacked + row % stacked;
            for (int column = first; column < end; column += run)
                (in->opcode == LOAD_2D ? load : store)(thread, access, access.offset + (column - first) * size, run * size,
                                                       start + b * block_bytes + in_block * size + column * column_step);
        }
    }
    return block.blocks * block.rows * block.columns * size;
}
