/* Matching the model's variants to devices, from what each states. No device is opened here. */
#pragma once

#include "driver.h"

/* The first device that `name` may mean and that can run a variant, and the best variant for it. */
int select_device(const char *name, DeviceInfo *device, const Variant **variant);
/* The best variant for the device among those without a matrix unit's test, or NULL. */
const Variant *find_portable_variant(const DeviceInfo *device);
