/* What a card's compiler would learn from a module. The CPU runtime accepts more and does not tell. */
#include "driver.h"

#include <spirv/unified1/spirv.h>
#include <string.h>

#define HEADER_WORDS 5

#define OPCODE(instruction) ((instruction)[0] & SpvOpCodeMask)
#define LENGTH(instruction) ((instruction)[0] >> SpvWordCountShift)

#define FOR_EACH_INSTRUCTION(instruction, module)                                                            \
    for (const uint32_t *instruction = module.words + HEADER_WORDS;                                          \
         instruction < module.words + module.count; instruction += LENGTH(instruction))

static const char *find_instruction_fault(const uint32_t *instruction, const Profile *profile) {
    switch (OPCODE(instruction)) {
    case SpvOpCapability:
        return instruction[1] == SpvCapabilityShader ? "The capability Shader is not supported." : NULL;
    case SpvOpMemoryModel:
        if (instruction[1] != SpvAddressingModelPhysical64 || instruction[2] != SpvMemoryModelOpenCL)
            return "The memory model must be Physical64 OpenCL.";
        return NULL;
    case SpvOpTypeFloat:
        if (instruction[2] == 64 && !profile->has_fp64)
            return "Double type is not supported on this platform.";
        return NULL;
    case SpvOpTypeInt:
        return instruction[3] ? "Integer types must have signedness 0." : NULL;
    case SpvOpExecutionMode:
        if (instruction[2] != SpvExecutionModeSubgroupSize)
            return NULL;
        for (uint32_t size = profile->least_subgroup; size <= 32; size *= 2)
            if (instruction[3] == size)
                return NULL;
        return "The GPU has no sub-groups of this size.";
    default:
        return NULL;
    }
}

const char *find_spirv_fault(Spirv module, ze_device_handle_t device) {
    if (module.count <= HEADER_WORDS || module.words[0] != SpvMagicNumber)
        return "The input is not SPIR-V.";
    if (ZE_MAKE_VERSION(module.words[1] >> 16, (module.words[1] >> 8 & 0xff)) > device->spirv_version)
        return "The SPIR-V version is newer than the driver.";
    FOR_EACH_INSTRUCTION(instruction, module) {
        if (LENGTH(instruction) == 0 || instruction + LENGTH(instruction) > module.words + module.count)
            return "The module is truncated.";
        const char *fault = find_instruction_fault(instruction, &device->profile);
        if (fault)
            return fault;
    }
    return NULL;
}

bool must_not_optimize(Spirv module) {
    FOR_EACH_INSTRUCTION(instruction, module) {
        if (OPCODE(instruction) == SpvOpExecutionMode && instruction[2] == SpvExecutionModeSubgroupSize)
            return false;
        if (OPCODE(instruction) == SpvOpControlBarrier)
            return true;
    }
    return false;
}

/* The first instruction with this opcode whose word at `position` is `id`. */
static const uint32_t *find(Spirv module, SpvOp opcode, int position, uint32_t id) {
    FOR_EACH_INSTRUCTION(instruction, module) {
        if (OPCODE(instruction) == opcode && instruction[position] == id)
            return instruction;
    }
    return NULL;
}

static Parameter describe_parameter(Spirv module, uint32_t type) {
    if (find(module, SpvOpTypePointer, 1, type))
        return (Parameter){sizeof(void *), .is_pointer = true};
    const uint32_t *scalar = find(module, SpvOpTypeInt, 1, type);
    if (!scalar)
        scalar = find(module, SpvOpTypeFloat, 1, type);
    /* No size matches a parameter of another type. */
    return (Parameter){scalar ? scalar[2] / 8 : 0, .is_pointer = false};
}

static const uint32_t *find_function(Spirv module, const char *name) {
    FOR_EACH_INSTRUCTION(instruction, module) {
        if (OPCODE(instruction) == SpvOpEntryPoint && strcmp((const char *)&instruction[3], name) == 0)
            return find(module, SpvOpFunction, 2, instruction[2]);
    }
    return NULL;
}

bool find_entry_point(Spirv module, const char *name, EntryPoint *entry) {
    const uint32_t *function = find_function(module, name);
    const uint32_t *signature = function ? find(module, SpvOpTypeFunction, 1, function[4]) : NULL;
    if (!signature || LENGTH(signature) - 3 > MAX_ARGUMENTS)
        return false;
    *entry = (EntryPoint){.parameter_count = LENGTH(signature) - 3};
    for (uint32_t i = 0; i < entry->parameter_count; i++)
        entry->parameters[i] = describe_parameter(module, signature[3 + i]);

    FOR_EACH_INSTRUCTION(instruction, module) {
        if (OPCODE(instruction) != SpvOpExecutionMode || instruction[1] != function[2])
            continue;
        if (instruction[2] == SpvExecutionModeLocalSize)
            memcpy(entry->group_size, &instruction[3], sizeof entry->group_size);
        if (instruction[2] == SpvExecutionModeSubgroupSize)
            entry->subgroup_size = instruction[3];
    }
    return true;
}
