#include "gpus.h"

#include <stdio.h>

static const GpuProduct *find_product(const DeviceInfo *info) {
    for (int i = 0; info->vendor_id == INTEL && i < MODEL.product_count; i++)
        if (MODEL.products[i].device_id == info->device_id)
            return &MODEL.products[i];
    return NULL;
}

int family_of(const DeviceInfo *info) {
    const GpuProduct *product = find_product(info);
    return product ? product->family : NONE;
}

bool takes_natives_of(const DeviceInfo *info, int family) {
    const GpuProduct *product = find_product(info);
    return product && product->family == family && product->takes_natives;
}

static bool precedes(int first, int second, int third, const int least[3]) {
    return first != least[0] ? first < least[0] : second != least[1] ? second < least[1] : third < least[2];
}

bool predates_xmx(const DeviceInfo *info) {
    if (family_of(info) == NONE)
        return false;
    const GpuFamily *family = &MODEL.families[family_of(info)];
    if (!family->week[0])
        return false;
    int parts[4] = {0};
    int count = sscanf(info->version, "%9d.%9d.%9d.%9d", &parts[0], &parts[1], &parts[2], &parts[3]);
    /* As in 31.0.101.4953, 1.3.26690 and 23.26.26690. One that cannot be read is taken for older. */
    if (count == 4 && parts[2] / 100 == 1)
        return precedes(parts[2], parts[3], 0, family->windows);
    if (count == 3 && parts[0] < 10)
        return precedes(parts[0], parts[1], parts[2], family->level_zero);
    return count < 2 || parts[0] > 99 || parts[1] > 99 || precedes(parts[0], parts[1], 0, family->week);
}
