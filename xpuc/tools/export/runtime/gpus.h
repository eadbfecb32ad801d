/* What is known of Intel's GPUs and their drivers beyond what they report. */
#pragma once

#include "driver.h"

#ifdef _WIN32
#define NEWER_DRIVER "install a newer driver from intel.com"
#else
#define NEWER_DRIVER "install a newer driver from https://github.com/intel/compute-runtime/releases"
#endif

/* Its place among the model's families, or NONE. */
int family_of(const DeviceInfo *info);
/* Whether to offer the device what was built for a family. Its driver may still refuse. */
bool takes_natives_of(const DeviceInfo *info, int family);
/* Whether the driver's compiler lacks the work-arounds for the faults of this GPU's XMX. */
bool predates_xmx(const DeviceInfo *info);
