// The extension module. src/ringserve/backends/cpu/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <mutex>

#include "executor.h"
#include "floors.h"
#include "int4.h"
#include "stack.h"

namespace nb = nanobind;

namespace ringserve {
namespace {

// Borrows the memory of Python objects, which cannot be resized until it is given back.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  template <class T>
  std::span<T> view(nb::handle object) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(object.ptr(), &view, std::is_const_v<T> ? 0 : PyBUF_WRITABLE) != 0) {
      views_.pop_back();
      throw nb::python_error();
    }
    if (view.len == 0) return {};
    require(view.len % sizeof(T) == 0 && reinterpret_cast<uintptr_t>(view.buf) % alignof(T) == 0,
            "an array has the wrong element type or length");
    return {static_cast<T*>(view.buf), view.len / sizeof(T)};
  }

  // Fills the spans from the first items of a tuple.
  template <class... T>
  void unpack(const nb::tuple& arrays, std::span<T>&... spans) {
    size_t index = 0;
    require(arrays.size() >= sizeof...(T), "an array is missing");
    ((spans = view<T>(arrays[index++])), ...);
  }

 private:
  std::deque<Py_buffer> views_;
};

// Lets other Python threads run during a call, and keeps their calls from overlapping it.
class SharedExecutor {
 public:
  SharedExecutor(std::string_view kernel_set, std::string_view format, int threads, int max_tokens,
                 int max_logits_requests)
      : executor_(kernel_set, format, threads, max_tokens, max_logits_requests) {}

  // Lives to the end of the expression that uses it.
  struct Access {
    nb::gil_scoped_release release;
    std::lock_guard<std::mutex> lock;
    Executor& executor;
    Executor* operator->() const { return &executor; }
  };

  // Waits for the launched steps first.
  Access access() { return {{}, std::lock_guard(mutex_), (executor_.finish_all(), executor_)}; }
  Access access_queue() { return {{}, std::lock_guard(mutex_), executor_}; }

 private:
  std::mutex mutex_;
  Executor executor_;
};

nb::object to_memoryview(Rows rows, int count) {
  if (!rows.data) return nb::none();
  PyObject* view = PyMemoryView_FromMemory(reinterpret_cast<char*>(rows.data),
                                           count * rows.stride * sizeof(float), PyBUF_WRITE);
  if (!view) throw nb::python_error();
  return nb::steal(view);
}

Step borrow_step(Borrowed& borrowed, nb::handle token_ids, nb::list groups, nb::tuple state,
                 nb::tuple logits_requests, nb::tuple results) {
  Step step;
  step.token_ids = borrowed.view<const int32_t>(token_ids);
  for (nb::handle item : groups) {
    const auto arrays = nb::cast<nb::tuple>(item);
    GroupBatch& group = step.groups.emplace_back();
    require(arrays.size() == 6, "a group is five arrays and the rotary size");
    borrowed.unpack(arrays, group.slots, group.chunks, group.segments, group.blocks, group.rope);
    group.rotary_size = nb::cast<int64_t>(arrays[5]);
  }
  borrowed.unpack(state, step.state_runs, step.state_blocks);
  borrowed.unpack(logits_requests, step.logits_requests, step.allowed, step.bias_ids,
                  step.bias_values, step.seen_ids, step.seen_counts);
  borrowed.unpack(results, step.result_ids, step.result_logprobs, step.ranks, step.attention);
  return step;
}

// Holds a launched step's arrays until the step has run, even if nobody asks for its results.
class Pending {
 public:
  Pending(SharedExecutor& executor, nb::handle token_ids, nb::list groups, nb::tuple state,
          nb::tuple logits_requests, nb::tuple results, nb::handle previous_ids)
      : executor_(executor) {
    launch_.step = borrow_step(borrowed_, token_ids, groups, state, logits_requests, results);
    launch_.step.previous_ids = borrowed_.view<const int32_t>(previous_ids);
    executor_.access_queue()->launch(launch_);
  }

  ~Pending() {
    if (!finished_) executor_.access();
  }

  void finish() {
    finished_ = true;
    executor_.access_queue()->finish(launch_);
  }

 private:
  SharedExecutor& executor_;
  Borrowed borrowed_;
  Launch launch_;
  bool finished_ = false;
};

void run(SharedExecutor& self, nb::handle token_ids, nb::list groups, nb::tuple state,
         nb::tuple logits_requests, nb::tuple results, nb::handle exchange) {
  Borrowed borrowed;
  const Step step = borrow_step(borrowed, token_ids, groups, state, logits_requests, results);
  self.access()->run(step, [&](int link, int rows, Rows source, Rows target) {
    const nb::gil_scoped_acquire acquire;
    exchange(link, rows, to_memoryview(source, rows), to_memoryview(target, rows));
  });
}

void round_to_int4(std::string_view kernel_set, int threads, std::string_view format,
                   nb::tuple arrays) {
  Borrowed borrowed;
  std::span<const std::byte> source;
  std::span<const float> importance;
  std::span<uint8_t> codes, zero_points;
  std::span<float> scales;
  borrowed.unpack(arrays, source, importance, codes, scales, zero_points);
  const nb::gil_scoped_release release;
  quantize_int4(kernel_set, threads, format, source, importance, codes, scales, zero_points);
}

nb::bytes to_bytes(const std::vector<std::byte>& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

void bind_executor(nb::module_& module) {
  using Self = SharedExecutor;
  nb::class_<Self>(module, "Executor")
      .def(nb::init<std::string_view, std::string_view, int, int, int>())
      .def("add_vector",
           [](Self& self, nb::handle values) {
             Borrowed borrowed;
             const auto floats = borrowed.view<const float>(values);
             return self.access()->add_vector(floats);
           })
      .def("add_matrix",
           [](Self& self, std::string_view format, int outputs, int inputs, bool gated, int bias,
              int up_bias, int scale_group, nb::handle input_order) {
             Borrowed borrowed;
             const auto order = borrowed.view<const int32_t>(input_order);
             return self.access()->add_matrix(format, outputs, inputs, gated, bias, up_bias,
                                              scale_group, order);
           })
      .def("fill_matrix",
           [](Self& self, int index, int first_output, bool up, std::string_view format,
              nb::handle source, nb::handle scales, nb::handle zero_points) {
             Borrowed borrowed;
             const auto bytes = borrowed.view<const std::byte>(source);
             const auto floats = borrowed.view<const float>(scales);
             const auto zeros = borrowed.view<const uint8_t>(zero_points);
             self.access()->fill_matrix(index, first_output, up, format, bytes, floats, zeros);
           })
      .def("weight_bytes", [](Self& self) { return self.access()->weight_bytes(); })
      .def("allocate_cache",
           [](Self& self, std::string_view format, int blocks, int block_size, nb::handle groups) {
             Borrowed borrowed;
             const auto specs = borrowed.view<const KvCacheSpec>(groups);
             self.access()->allocate_cache(format, blocks, block_size, specs);
           })
      .def("set_plan",
           [](Self& self, nb::handle plan) {
             Borrowed borrowed;
             const auto operations = borrowed.view<const Operation>(plan);
             self.access()->set_plan(operations);
           })
      .def("run", run)
      .def("zero_blocks",
           [](Self& self, const std::vector<int64_t>& blocks) {
             self.access()->cache().zero_blocks(blocks);
           })
      .def("copy_slots",
           [](Self& self, const std::vector<int64_t>& sources, const std::vector<int64_t>& targets,
              int group) { self.access()->cache().copy_slots(sources, targets, group); })
      .def(
          "copy_blocks",
          [](Self& self, const std::vector<int64_t>& sources, const std::vector<int64_t>& targets) {
            self.access()->cache().copy_blocks(sources, targets);
          })
      .def("read_blocks",
           [](Self& self, const std::vector<int64_t>& blocks) {
             const auto bytes = self.access()->cache().read_blocks(blocks);
             return to_bytes(bytes);
           })
      .def("write_blocks",
           [](Self& self, const std::vector<int64_t>& blocks, nb::handle data) {
             Borrowed borrowed;
             const auto bytes = borrowed.view<const std::byte>(data);
             self.access()->cache().write_blocks(blocks, bytes);
           })
      .def("wipe_scratch", [](Self& self) { self.access()->wipe_scratch(); })
      .def(
          "read_scratch",
          [](Self& self, std::optional<int> buffer) {
            const auto bytes = self.access()->read_scratch(buffer);
            return to_bytes(bytes);
          },
          nb::arg("buffer").none());
}

}  // namespace
}  // namespace ringserve

NB_MODULE(_native, module) {
  using namespace ringserve;
  // An engine that is still running when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  module.def("supported_kernel_sets", supported_kernel_sets);
  module.def("read_bandwidth", read_bandwidth, nb::call_guard<nb::gil_scoped_release>());
  module.def("peak_operations", peak_operations, nb::call_guard<nb::gil_scoped_release>());
  module.def("quantize_int4", round_to_int4);
  module.def("wipe_stack", [] { wipe_stack(512 << 10); });
  bind_executor(module);
  nb::class_<Pending>(module, "Pending")
      .def(nb::init<SharedExecutor&, nb::handle, nb::list, nb::tuple, nb::tuple, nb::tuple,
                    nb::handle>(),
           nb::keep_alive<1, 2>())
      .def("finish", &Pending::finish);
}
