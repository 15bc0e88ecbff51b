// Which CPU a thread runs on. Outside Linux nothing is known, and nothing moves.
#pragma once

#include <span>

namespace ringserve {

int current_cpu();  // or -1

// Moves this thread off these CPUs if it may run on another. It stays free to come back.
void leave_cpus(std::span<const int> cpus);

}  // namespace ringserve
