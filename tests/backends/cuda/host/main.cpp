// Runs one launch of the kernel in KERNEL_FILE. See emulator.py for what it reads and writes.
#include <cstdio>
#include <cstring>

#include KERNEL_FILE

namespace {

Arguments arguments;

void read_into(void* target, size_t size) {
  if (std::fread(target, 1, size, stdin) != size) std::abort();
}

int read_number() {
  int number;
  read_into(&number, sizeof number);
  return number;
}

}  // namespace

int main() {
  const lanes::Index grid = {read_number(), read_number()};
  const int threads = read_number(), shared_bytes = read_number(), pointers = read_number();
  if (read_number() != sizeof arguments) std::abort();
  read_into(&arguments, sizeof arguments);
  // Each tensor gets an allocation of exactly its size, which AddressSanitizer then guards.
  void* buffers[32];
  int sizes[32];
  for (int i = 0; i < pointers; ++i) {
    buffers[i] = (sizes[i] = read_number()) ? std::malloc(sizes[i]) : nullptr;
    read_into(buffers[i], sizes[i]);
  }
  std::memcpy(&arguments, buffers, pointers * sizeof(void*));
  lanes::run_grid(grid, threads, shared_bytes, [] { KERNEL_NAME(arguments); });
  for (int i = 0; i < pointers; ++i) {
    std::fwrite(buffers[i], 1, sizes[i], stdout);
    std::free(buffers[i]);
  }
}
