// Serves executors over standard input and output, for builds that Python cannot load. A message
// is a count, and that many arrays with their sizes before them. executor.py is the other end.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <tuple>

#include "executor.h"

using namespace ringserve;

namespace {

using Bytes = std::span<const std::byte>;

void read_exactly(void* target, size_t bytes) {
  if (bytes > 0 && std::fread(target, bytes, 1, stdin) != 1) std::exit(0);
}

uint64_t read_size() {
  uint64_t size;
  read_exactly(&size, sizeof size);
  return size;
}

void write_size(uint64_t size) { std::fwrite(&size, sizeof size, 1, stdout); }

// Each array has an allocation of its own, so that a sanitizer sees a read past its end.
class Message {
 public:
  Message() : arrays_(read_size()) {
    for (std::vector<std::byte>& array : arrays_) {
      array.resize(read_size());
      read_exactly(array.data(), array.size());
    }
  }

  template <class T>
  std::span<T> array() {
    std::vector<std::byte>& bytes = arrays_.at(next_++);
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  template <class... T>
  void unpack(std::span<T>&... spans) {
    ((spans = array<T>()), ...);
  }

  int number() { return int(array<int64_t>()[0]); }

  std::string_view text() {
    const std::span<char> letters = array<char>();
    return {letters.data(), letters.size()};
  }

 private:
  std::vector<std::vector<std::byte>> arrays_;
  size_t next_ = 0;
};

void send(std::string_view kind, std::initializer_list<Bytes> arrays = {}) {
  const auto write = [](Bytes bytes) {
    write_size(bytes.size());
    if (!bytes.empty()) std::fwrite(bytes.data(), bytes.size(), 1, stdout);
  };
  write_size(1 + arrays.size());
  write(std::as_bytes(std::span(kind)));
  for (const Bytes bytes : arrays) write(bytes);
  std::fflush(stdout);
}

void send_number(int64_t number) { send("done", {std::as_bytes(std::span(&number, 1))}); }

struct LinkFailed {};

void exchange(int link, int rows, Rows source, Rows target) {
  const int64_t numbers[] = {link, rows};
  const std::span<float> floats(target.data, rows * target.stride);
  send("link",
       {std::as_bytes(std::span(numbers)),
        std::as_bytes(std::span(source.data, rows * source.stride)), std::as_bytes(floats)});
  Message reply;
  const auto filled = reply.array<float>();
  if (filled.empty()) throw LinkFailed{};
  std::ranges::copy(filled, floats.begin());
}

void run(Executor& executor, Message& in) {
  Step step;
  in.unpack(step.token_ids);
  step.groups.resize(in.number());
  for (GroupBatch& group : step.groups) {
    in.unpack(group.slots, group.chunks, group.segments, group.blocks, group.rope);
    group.rotary_size = in.number();
  }
  in.unpack(step.state_runs, step.state_blocks);
  in.unpack(step.logits_requests, step.allowed, step.bias_ids, step.bias_values, step.seen_ids,
            step.seen_counts, step.result_ids, step.result_logprobs, step.ranks, step.attention);
  try {
    executor.run(step, exchange);
  } catch (const LinkFailed&) {
    return;
  }
  send("done", {std::as_bytes(step.result_ids), std::as_bytes(step.result_logprobs),
                std::as_bytes(step.ranks), std::as_bytes(step.attention)});
}

// Braces, unlike parentheses, evaluate arguments in order.
template <class... Arguments>
struct Call {
  Call(Arguments... arguments) : arguments(arguments...) {}
  auto on(auto function) { return std::apply(function, arguments); }
  std::tuple<Arguments...> arguments;
};

void answer(std::string_view method, Executor& self, Message& in) {
  if (method == "run") return run(self, in);
  if (method == "add_vector") return send_number(self.add_vector(in.array<float>()));
  if (method == "weight_bytes") return send_number(self.weight_bytes());
  if (method == "read_blocks") return send("done", {self.cache().read_blocks(in.array<int64_t>())});
  if (method == "add_matrix") {
    return send_number(Call{in.text(), in.number(), in.number(), in.number(), in.number(),
                            in.number(), in.number(), in.array<int32_t>()}
                           .on([&](auto... arguments) { return self.add_matrix(arguments...); }));
  }
  if (method == "fill_matrix") {
    Call{in.number(),           in.number(),       in.number(),        in.text(),
         in.array<std::byte>(), in.array<float>(), in.array<uint8_t>()}
        .on([&](auto... arguments) { self.fill_matrix(arguments...); });
  } else if (method == "allocate_cache") {
    Call{in.text(), in.number(), in.number(), in.array<KvCacheSpec>()}.on(
        [&](auto... arguments) { self.allocate_cache(arguments...); });
  } else if (method == "copy_slots") {
    Call{in.array<int64_t>(), in.array<int64_t>(), in.number()}.on(
        [&](auto... arguments) { self.cache().copy_slots(arguments...); });
  } else if (method == "write_blocks") {
    Call{in.array<int64_t>(), in.array<std::byte>()}.on(
        [&](auto... arguments) { self.cache().write_blocks(arguments...); });
  } else if (method == "copy_blocks") {
    Call{in.array<int64_t>(), in.array<int64_t>()}.on(
        [&](auto... arguments) { self.cache().copy_blocks(arguments...); });
  } else if (method == "zero_blocks") {
    self.cache().zero_blocks(in.array<int64_t>());
  } else if (method == "set_plan") {
    self.set_plan(in.array<Operation>());
  } else {
    require(method == "wipe_scratch", "no such method");
    self.wipe_scratch();
  }
  send("done");
}

}  // namespace

int main() {
  static std::map<int, Executor> executors;
  while (true) {
    Message in;
    const std::string_view method = in.text();
    const int id = in.number();
    try {
      if (method == "create") {
        Call{in.text(), in.text(), in.number(), in.number(), in.number()}.on(
            [&](auto... arguments) { executors.try_emplace(id, arguments...); });
        send("done");
      } else {
        answer(method, executors.at(id), in);
      }
    } catch (const std::invalid_argument& error) {
      send("refused", {std::as_bytes(std::span(error.what(), std::strlen(error.what())))});
    }
  }
}
