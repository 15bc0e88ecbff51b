// Dead stack frames keep users' text and activations until something overwrites them.
#pragma once

#include <cstddef>

namespace ringserve {

// Zeroes up to `bytes` of the calling thread's stack below the caller's frame. Without glibc it
// does nothing.
void wipe_stack(size_t bytes);

}  // namespace ringserve
