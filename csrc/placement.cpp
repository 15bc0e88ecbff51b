#include "placement.h"

#if defined(__linux__)
#include <sched.h>
#endif

namespace ringserve {

#if defined(__linux__)
int current_cpu() { return sched_getcpu(); }

void leave_cpus(std::span<const int> cpus) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  for (const int cpu : cpus) {
    if (cpu >= 0) CPU_CLR(cpu, &others);
  }
  if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}
#else
int current_cpu() { return -1; }
void leave_cpus(std::span<const int>) {}
#endif

}  // namespace ringserve
