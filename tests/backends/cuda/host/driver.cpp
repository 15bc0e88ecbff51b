// Stands in for libcuda. It is compiled against the real cuda.h, and describes what it was given.
#include <cuda.h>

#include <cstdio>

namespace {

struct Arguments {
  void* present;
  void* absent;
  int count;
  float scale;
};

int allowed_shared_bytes;

}  // namespace

extern "C" {

char description[256];

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "named symbol not found";
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(0xF00000000F);
  return *name ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) allowed_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void**) {
  const auto& a = *static_cast<const Arguments*>(parameters[0]);
  const bool dependent = c->numAttrs == 1 &&
                         c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                         c->attrs->value.programmaticStreamSerializationAllowed == 1;
  std::snprintf(
      description, sizeof description,
      "%p grid %u %u %u block %u %u %u shared %u of %d stream %p dependent %d: %p %d %d %g",
      function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
      c->sharedMemBytes, allowed_shared_bytes, c->hStream, dependent, a.present, !a.absent, a.count,
      a.scale);
  return CUDA_SUCCESS;
}
}
