/* Every way to launch a kernel, but for graphs. The driver always gets the stream as the program named it. */
#include "throttle.h"

#define DEFINE_KERNEL(name, stream_zero)                                                                               \
    CUresult name(CU_KERNEL_PARAMETERS, void **extra) {                                                                \
        pace_stream(1, stream ? stream : stream_zero);                                                                 \
        return DRIVER(name)(CU_KERNEL_ARGUMENTS, extra);                                                               \
    }
CU_DEFINE_TWINS(DEFINE_KERNEL, cuLaunchKernel)

#define DEFINE_COOPERATIVE(name, stream_zero)                                                                          \
    CUresult name(CU_KERNEL_PARAMETERS) {                                                                              \
        pace_stream(1, stream ? stream : stream_zero);                                                                 \
        return DRIVER(name)(CU_KERNEL_ARGUMENTS);                                                                      \
    }
CU_DEFINE_TWINS(DEFINE_COOPERATIVE, cuLaunchCooperativeKernel)

#define DEFINE_CONFIGURED(name, stream_zero)                                                                           \
    CUresult name(const struct cu_launch_config *config, CUfunction function, void **parameters, void **extra) {       \
        if (config)                                                                                                    \
            pace_stream(1, config->stream ? config->stream : stream_zero);                                             \
        return DRIVER(name)(config, function, parameters, extra);                                                      \
    }
CU_DEFINE_TWINS(DEFINE_CONFIGURED, cuLaunchKernelEx)

CUresult cuLaunchCooperativeKernelMultiDevice(struct cu_device_launch *launches, unsigned count, unsigned flags) {
    for (unsigned index = 0; launches && index < count; index++)
        pace_stream(1, launches[index].stream ? launches[index].stream : CU_STREAM_LEGACY);
    return DRIVER(cuLaunchCooperativeKernelMultiDevice)(launches, count, flags);
}

CUresult cuLaunch(CUfunction function) {
    pace_stream(1, CU_STREAM_LEGACY);
    return DRIVER(cuLaunch)(function);
}

CUresult cuLaunchGrid(CUfunction function, int width, int height) {
    pace_stream(1, CU_STREAM_LEGACY);
    return DRIVER(cuLaunchGrid)(function, width, height);
}

CUresult cuLaunchGridAsync(CUfunction function, int width, int height, CUstream stream) {
    pace_stream(1, stream ? stream : CU_STREAM_LEGACY);
    return DRIVER(cuLaunchGridAsync)(function, width, height, stream);
}
