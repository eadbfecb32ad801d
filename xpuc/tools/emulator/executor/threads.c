// Runs work-groups: their threads one after another, each up to its next barrier.

#include <fenv.h>
#include <stdlib.h>

#include "thread.h"

Fault locate(const Thread *thread, Fault fault) {
    fault.instruction = thread->pc;
    fault.thread = thread->number;
    fault.group = thread->group->number;
    return fault;
}

void stop(const Thread *thread, Fault fault) {
    thread->group->report->fault = locate(thread, fault);
    longjmp(thread->group->on_fault, 1);
}

// The processor rounds as the thread's control register says.
static void set_rounding(const Thread *thread) {
    static const int modes[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    fesetround(modes[thread->registers[CONTROL_REGISTER] >> 4 & 3]);
}

// The lanes in which the predicate holds, and those in which it is unknown.
static Lanes read_predicate(const Thread *thread, const Instruction *in) {
    Mask all = first_lanes(in->lanes);
    if (!in->predication) return (Lanes){all, 0};
    Mask flags = word_at(thread->registers + in->flag), unknown = word_at(thread->unknown + in->flag);
    for (int first = 0; in->predication != EACH && first < MOST_LANES; first += in->predicate_group) {
        Mask group = first_lanes(in->predicate_group) << first;
        bool is_settled = (in->predication == ANY ? flags : ~flags) & ~unknown & group;
        flags = is_settled == (in->predication == ANY) ? flags | group : flags & ~group;
        unknown = !is_settled && (unknown & group) ? unknown | group : unknown & ~group;
    }
    if (in->inverts_predicate) flags = ~flags;
    return (Lanes){flags >> in->first_lane & all, unknown >> in->first_lane & all};
}

static void park(Thread *thread, Mask lanes, uint32_t where) {
    thread->active &= ~lanes;
    thread->waiting |= lanes;
    for (; lanes; lanes &= lanes - 1) thread->resumes_at[__builtin_ctz(lanes)] = where;
}

// Lanes that wait at the instruction `where` go on from there.
static void wake(Thread *thread, uint32_t where) {
    for (Mask rest = thread->waiting | thread->doubtful; rest; rest &= rest - 1) {
        int lane = __builtin_ctz(rest);
        Mask bit = 1u << lane;
        if (thread->waiting & bit && thread->resumes_at[lane] == where)
            thread->waiting &= ~bit, thread->active |= bit;
        if (thread->active & bit && thread->certain_at[lane] <= where) thread->doubtful &= ~bit;
    }
}

// What a lane computes after a branch on an unknown value is unknown, until the two ways have met.
static void doubt(Thread *thread, Mask lanes, uint32_t until) {
    for (Mask rest = lanes; rest; rest &= rest - 1) {
        int lane = __builtin_ctz(rest);
        if (!(thread->doubtful >> lane & 1) || thread->certain_at[lane] < until) thread->certain_at[lane] = until;
    }
    thread->doubtful |= lanes;
}

// Of the thread's active lanes, those in `lanes`. A branch of one lane decides for all.
static Mask branching(const Thread *thread, const Instruction *in, Mask lanes) {
    return thread->active & (in->lanes == 1 ? -lanes : lanes << in->first_lane);
}

// Gives the next instruction. Lanes that go forward wait there, and in a loop those that leave it wait.
static uint32_t go_to(Thread *thread, const Instruction *in, Lanes predicate) {
    uint32_t next = thread->pc + 1, target = in->target;
    // A lane that may go either way stays, so that what it might have written becomes unknown.
    Mask going = branching(thread, in, predicate.enabled & ~predicate.doubtful);
    doubt(thread, branching(thread, in, predicate.doubtful), target > next ? target : next);
    if (target >= next) {
        park(thread, going, target);
        return thread->active ? next : (uint32_t)in->next_join;
    }
    // A lane in doubt leaves the loop, which it might else never do.
    if (going &= ~thread->doubtful) {
        park(thread, thread->active & ~going, next);
        return target;
    }
    wake(thread, next);
    return next;
}

// The register that `call` names keeps where to return to, and with which lanes.
static uint32_t call(Thread *thread, const Instruction *in, Lanes predicate) {
    Mask calling = branching(thread, in, predicate.enabled);
    if (!calling) return thread->pc + 1;
    set_word(thread->registers + in->destination.offset, thread->pc + 1);
    set_word(thread->registers + in->destination.offset + 4, thread->active);
    thread->active = calling;
    return in->target;
}

static uint32_t return_from_call(Thread *thread, const Instruction *in) {
    thread->active = word_at(thread->registers + in->sources[0].offset + 4);
    return word_at(thread->registers + in->sources[0].offset);
}

static void execute(Thread *thread, const Instruction *in, Lanes predicate) {
    Mask all = first_lanes(in->lanes), running = in->no_mask ? all : thread->active >> in->first_lane & all;
    Lanes lanes = {running, in->no_mask ? 0 : thread->doubtful >> in->first_lane & running};
    // The predicate of `sel` chooses a source, and turns off no lane.
    if (in->opcode != SEL) {
        lanes.enabled &= predicate.enabled | predicate.doubtful;
        lanes.doubtful = (lanes.doubtful | predicate.doubtful) & lanes.enabled;
    }
    bool is_2d = in->opcode == LOAD_2D || in->opcode == STORE_2D || in->opcode == PREFETCH_2D;
    if (is_2d && predicate.enabled && thread->active && thread->active != first_lanes(16))
        stop(thread, (Fault){.kind = PARTIAL_SUBGROUP});
    if (!lanes.enabled) return;
    switch (in->opcode) {
    case UNKNOWN: stop(thread, (Fault){.kind = UNKNOWN_INSTRUCTION});
    case MADM:
        // A division of unknown values leads here, and its result is unknown already.
        if (lanes.enabled & ~lanes.doubtful) stop(thread, (Fault){.kind = UNKNOWN_INSTRUCTION});
        break;
    case LOAD: case STORE: case COMPARE_AND_SWAP:
        thread->group->report->bytes[thread->pc] += send_message(thread, in, lanes);
        break;
    case LOAD_2D: case STORE_2D: case PREFETCH_2D:
        if (lanes.doubtful) stop(thread, (Fault){.kind = DEPENDS_ON_UNWRITTEN});
        thread->group->report->bytes[thread->pc] += send_block_2d(thread, in);
        break;
    case DPAS: multiply_matrices(thread, in); break;
    default:
        compute(thread, in, lanes, predicate);
        if (in->destination.offset == CONTROL_REGISTER) set_rounding(thread);
    }
}

// Up to the end, or to an instruction that needs other threads: a barrier or a dpasw.
static void run_alone(Thread *thread) {
    Group *group = thread->group;
    set_rounding(thread);
    for (;;) {
        if (*group->cancelled) stop(thread, (Fault){.kind = ENDLESS});
        const Instruction *in = &group->launch->code[thread->pc];
        uint32_t next = thread->pc + 1;
        Lanes predicate = read_predicate(thread, in);
        group->report->executions[thread->pc]++;
        bool is_for_all_lanes = in->opcode == BARRIER || in->opcode == JMPI || in->opcode == CALL;
        if (is_for_all_lanes && branching(thread, in, predicate.doubtful))
            stop(thread, (Fault){.kind = DEPENDS_ON_UNWRITTEN});
        switch (in->opcode) {
        case NOP: break;
        case END: thread->has_ended = true; return;
        case BARRIER: if (predicate.enabled) return; break;
        case DPASW: if (predicate.enabled && thread->active) return; break;
        case GOTO: next = go_to(thread, in, predicate); break;
        case JOIN:
            wake(thread, thread->pc);
            if (!thread->active) next = in->next_join;
            break;
        case JMPI: if (predicate.enabled) next = in->target; break;
        case CALL: next = call(thread, in, predicate); break;
        case RET: next = return_from_call(thread, in); break;
        default: execute(thread, in, predicate);
        }
        if (next >= group->launch->length) stop(thread, (Fault){.kind = ENDLESS});
        thread->pc = next;
    }
}

static bool is_at_dpasw(const Thread *thread) { return thread->group->launch->code[thread->pc].opcode == DPASW; }

// Two neighbouring threads, or the last of an odd number. They keep step only where a dpasw makes them.
static void run_to_barrier(Thread *pair, uint32_t count) {
    for (;;) {
        for (uint32_t i = 0; i < count; i++) run_alone(&pair[i]);
        Thread *waiting = is_at_dpasw(pair) ? pair : &pair[count - 1];
        if (!is_at_dpasw(waiting)) return;
        if (count < 2 || pair[0].pc != pair[1].pc) stop(waiting, (Fault){.kind = UNPAIRED});
        multiply_in_pair(pair, &pair->group->launch->code[pair->pc]);
        pair[0].pc++, pair[1].pc++;
    }
}

static void forget(Memory memory) {
    memset(memory.data, 0xFF, memory.size);
    memset(memory.unknown, 0xFF, memory.size);
}

// A thread finds its place in r0 and the first arguments in r1. Its own code loads the rest.
static void start(Thread *thread) {
    const Launch *launch = thread->group->launch;
    uint64_t group = thread->group->number;
    uint32_t width = launch->simd_width, left = launch->group_size - thread->number * width;
    forget((Memory){thread->registers, thread->unknown, .size = REGISTERS_END});
    forget(thread->scratch);

    uint32_t header[16] = {
        [1] = group % launch->groups[0],
        [2] = thread->number | (launch->group_size + width - 1) / width << 24,
        [6] = group / launch->groups[0] % launch->groups[1],
        [7] = group / launch->groups[0] / launch->groups[1],
    };
    memcpy(thread->registers, header, launch->register_bytes);
    memcpy(thread->registers + launch->register_bytes, launch->inline_data.data, launch->inline_data.size);
    memset(thread->unknown, 0, launch->register_bytes + launch->inline_data.size);
    set_word(thread->registers + CONTROL_REGISTER, 0);
    set_word(thread->unknown + CONTROL_REGISTER, 0);

    thread->pc = thread->waiting = thread->doubtful = thread->has_ended = 0;
    thread->active = first_lanes(left < width ? left : width);
}

static void run_group(Group *group, Thread *threads, uint32_t count) {
    forget(group->local);
    for (uint32_t i = 0; i < count; i++) start(&threads[i]);
    for (;;) {
        memset(group->writers, 0, group->local.size);
        memset(group->readers, 0, group->local.size);
        uint32_t ended = 0;
        for (uint32_t i = 0; i < count; i += 2) run_to_barrier(&threads[i], i + 1 < count ? 2 : 1);
        for (uint32_t i = 0; i < count; i++) ended += threads[i].has_ended;
        if (ended == count) return;
        for (uint32_t i = 0; i < count; i++) {
            if (threads[i].has_ended) continue;
            if (ended) stop(&threads[i], (Fault){.kind = BARRIER_SKIPPED});
            threads[i].pc++;
        }
    }
}

static uint8_t *take(uint8_t **rest, size_t size) { return (*rest += size) - size; }

static Memory take_memory(uint8_t **rest, size_t size) {
    uint8_t *both = take(rest, 2 * size);
    return (Memory){both, both + size, size, size};
}

bool can_run_here(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

void run_groups(const Launch *launch, uint64_t first, uint64_t end, Report *report, const bool *cancelled) {
    uint32_t count = (launch->group_size + launch->simd_width - 1) / launch->simd_width;
    Thread *threads = malloc(count * (sizeof(Thread) + 2ull * launch->scratch_bytes) + 4ull * launch->local_bytes);
    if (!threads) {
        report->fault.kind = NO_HOST_MEMORY;
        return;
    }
    uint8_t *rest = (uint8_t *)(threads + count);
    Group group = {.launch = launch, .report = report, .cancelled = cancelled, .local = take_memory(&rest, launch->local_bytes)};
    group.writers = take(&rest, launch->local_bytes);
    group.readers = take(&rest, launch->local_bytes);
    for (uint32_t i = 0; i < count; i++) {
        threads[i].group = &group;
        threads[i].number = i;
        threads[i].scratch = take_memory(&rest, launch->scratch_bytes);
    }

    // A library may have told the processor to flush denormals, which the kernels keep.
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    if (!setjmp(group.on_fault))
        for (group.number = first; group.number < end; group.number++) run_group(&group, threads, count);
    fesetenv(&callers);
    free(threads);
}
