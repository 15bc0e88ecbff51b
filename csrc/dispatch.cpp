// Chooses among the kernel sets that CMakeLists.txt builds.
#include "kernel_set.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ringserve {

namespace avx512_bf16 {
extern const KernelSet kKernels;
}
namespace avx512_bf16_zen4 {  // the same arithmetic, with other prefetches
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace neon {
extern const KernelSet kKernels;
}
namespace portable {
extern const KernelSet kKernels;
}

namespace {

struct Candidate {
  const char* name;
  const KernelSet& kernels;
  bool supported;
};

std::vector<Candidate> candidates() {
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the wide registers.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 =
      has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  const bool is_zen4 = has_bf16 && __builtin_cpu_is("amdfam19h");
#elif defined(__aarch64__) && defined(__linux__)
  const bool has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  const bool has_dot_product = true;
#elif defined(__aarch64__)
  const bool has_dot_product = false;
#endif
  return {
#if defined(__x86_64__)
      {"avx512_bf16", is_zen4 ? avx512_bf16_zen4::kKernels : avx512_bf16::kKernels, has_bf16},
      {"avx512", avx512::kKernels, has_avx512},
      {"avx2", avx2::kKernels, has_avx2},
#elif defined(__aarch64__)
      {"neon", neon::kKernels, has_dot_product},
#endif
      {"portable", portable::kKernels, true},
  };
}

}  // namespace

std::vector<std::string> supported_kernel_sets() {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates()) {
    if (candidate.supported) names.emplace_back(candidate.name);
  }
  return names;
}

const KernelSet& find_kernel_set(std::string_view name) {
  for (const Candidate& candidate : candidates()) {
    if (candidate.supported && candidate.name == name) return candidate.kernels;
  }
  throw std::invalid_argument("this CPU cannot run that kernel set");
}

const FormatKernels& find_format(const KernelSet& kernels, std::string_view name) {
  for (const FormatKernels& format : kernels.formats) {
    if (format.name == name) return format;
  }
  throw std::invalid_argument("the CPU kernels have no number format " + std::string(name));
}

}  // namespace ringserve
