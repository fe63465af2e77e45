// The simulated accelerator: its memory, streams, generators and operators. See __init__.py.
//
// An operator runs the CPU's kernel on aliases of the device's memory, at once. Only non-blocking
// copies to the host are put off, for as long as CUDA might put them off.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <map>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IntArrayRef;
using c10::Stream;
using std::optional;

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex COUNT = 2;
constexpr c10::DispatchKeySet ON_SIM(c10::DispatchKey::PrivateUse1), ON_CPU(c10::DispatchKey::CPU);

// Guards the memory's figures, the pinned ranges and the queues. Python is never entered under it.
auto* mutex = new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

std::atomic<int64_t> waits, launches;
std::atomic<bool> started, in_bad_fork;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[COUNT] = {};

void start() {
  TORCH_CHECK(!in_bad_fork, "Cannot re-initialize SIM in forked subprocess");
  started = true;
}

DeviceIndex index_of(optional<Device> device) {
  DeviceIndex index = device && device->has_index() ? device->index() : current_device;
  TORCH_CHECK(index < COUNT, "SIM error: invalid device ordinal");
  return index;
}

// Memory

struct Memory {
  int64_t used = 0, peak = 0, ooms = 0, total = int64_t(16) << 30, cap = total;
} memories[COUNT];

// Lives for as long as a storage, an alias or a copy in flight refers to it.
struct Block {
  Block(size_t size, DeviceIndex device)
      : data(aligned_alloc(64, (size / 64 + 1) * 64)), size(size), device(device) {
    if (!data) throw std::bad_alloc();
  }
  ~Block() { free(data); }
  void* data;
  size_t size;
  DeviceIndex device;
  int readers = 0;  // copies in flight on side streams
  bool is_recorded = false;  // by `record_stream`
};
using Held = std::shared_ptr<Block>;

void let_go(void* held) { delete static_cast<Held*>(held); }

void free_on_device(void* held) {
  Lock lock(*mutex);
  Block& block = **static_cast<Held*>(held);
  memories[block.device].used -= block.size;
  // CUDA's allocator would hand this memory out again, under the copy that still reads it.
  if (block.readers && !block.is_recorded) memset(block.data, 0xFF, block.size);
  let_go(held);
}

Held block_of(const c10::DataPtr& pointer) {
  auto* held = pointer.cast_context<Held>(free_on_device);
  return held ? *held : nullptr;
}

struct DeviceMemory : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    start();
    Device device(SIM, current_device);
    if (!size) return {nullptr, device};
    Lock lock(*mutex);
    Memory& memory = memories[current_device];
    bool fits = memory.used + int64_t(size) <= std::min(memory.cap, memory.total);
    memory.ooms += !fits;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "SIM out of memory. Tried to allocate ", size,
                     " bytes on ", device, ", where ", memory.used, " are in use.");
    auto* held = new Held(std::make_shared<Block>(size, current_device));
    memory.peak = std::max(memory.peak, memory.used += size);
    return {(*held)->data, held, free_on_device, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return started; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, Stream) override {
    if (Held block = block_of(pointer)) block->is_recorded = true;
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = memories[index].used;
    stats.allocated_bytes[0].peak = memories[index].peak;
    stats.reserved_bytes = stats.active_bytes = stats.allocated_bytes;
    stats.num_ooms = memories[index].ooms;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex index) override { memories[index].ooms = 0; }
  void resetPeakStats(DeviceIndex index) override { memories[index].peak = memories[index].used; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return {memories[index].total - memories[index].used, memories[index].total};
  }
}& device_memory = *new DeviceMemory;

auto& pinned = *new std::map<const char*, size_t>;  // sizes, by address

bool is_pinned(const void* address) {
  Lock lock(*mutex);
  auto after = pinned.upper_bound(static_cast<const char*>(address));
  return after != pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

void free_pinned(void* held) {
  Lock lock(*mutex);
  pinned.erase(static_cast<char*>((*static_cast<Held*>(held))->data));
  let_go(held);
}

struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    start();
    Lock lock(*mutex);
    auto* held = new Held(std::make_shared<Block>(size, -1));
    pinned[static_cast<char*>((*held)->data)] = size;
    return {(*held)->data, held, free_pinned, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
}& pinned_memory = *new PinnedMemory;

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_memory.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

// Makes a tensor over `storage` that is laid out as `like` is.
Tensor over(c10::Storage storage, const Tensor& like) {
  auto keys = storage.device_type() == SIM ? ON_SIM : ON_CPU;
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  auto* inner = made.unsafeGetTensorImpl();
  inner->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  inner->_set_conj(like.is_conj());
  inner->_set_neg(like.is_neg());
  return made;
}

// Makes a CPU storage over the same memory, which holds no Python object alive.
c10::Storage host_storage(const c10::Storage& storage) {
  auto* held = storage.data_ptr().cast_context<Held>(free_pinned);
  auto* kept = new Held(held ? *held : block_of(storage.data_ptr()));
  c10::DataPtr pointer(storage.data_ptr().get(), kept, let_go, c10::kCPU);
  return {{}, storage.nbytes(), std::move(pointer), c10::GetAllocator(c10::kCPU), true};
}

Tensor on_host(const Tensor& tensor) { return over(host_storage(tensor.storage()), tensor); }

// Streams

struct Copy {
  Tensor from, to;
  Held source;  // on a side stream, which has not read it yet
};

struct Queue {
  std::deque<Copy> copies;
  int64_t done = 0;
  bool was_polled = false;
  double clock = 0;  // in ms, once all is done. Only copies take time, at 10 GB/s.

  int64_t end() const { return done + copies.size(); }

  void run_to(int64_t mark) {
    c10::InferenceMode plain;
    for (; done < mark; ++done, copies.pop_front(), was_polled = false) {
      copies.front().to.copy_(copies.front().from);
      if (copies.front().source) --copies.front().source->readers;
    }
  }

  // Work is never ready when first asked about, and always when asked again.
  bool poll(int64_t mark) {
    if (done < mark && std::exchange(was_polled, true)) run_to(mark);
    return done >= mark;
  }
};

auto& queues = *new std::map<std::pair<DeviceIndex, c10::StreamId>, Queue>;

Queue& queue_of(Stream stream) { return queues[{stream.device_index(), stream.id()}]; }

Stream current_stream(DeviceIndex index) {
  return Stream(Stream::UNSAFE, Device(SIM, index), current_streams[index]);
}

void finish(Stream stream) {
  Lock lock(*mutex);
  queue_of(stream).run_to(queue_of(stream).end());
}

void wait_for(Stream stream) {
  ++waits;
  finish(stream);
}

void launch(DeviceIndex index) {
  start();
  ++launches;
  if (current_streams[index]) finish(current_stream(index));  // A stream keeps its order.
}

struct Event {
  Stream stream;
  int64_t mark;
  double time;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Device getDevice() const override { return {SIM, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {SIM, std::exchange(current_device, index_of(device))};
  }
  Stream getStream(Device device) const override { return current_stream(index_of(device)); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, Device(SIM, index_of(device)));
  }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last;
    start();
    return Stream(Stream::UNSAFE, Device(SIM, index_of(device)), ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = current_stream(stream.device_index());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const Stream& stream) const override {
    Lock lock(*mutex);
    return queue_of(stream).poll(queue_of(stream).end());
  }
  void synchronizeStream(const Stream& stream) const override { wait_for(stream); }
  void synchronizeDevice(DeviceIndex index) const override {
    Lock lock(*mutex);
    ++waits;
    for (auto& [key, queue] : queues)
      if (key.first == index) queue.run_to(queue.end());
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(*mutex);
    destroyEvent(*event, 0);
    *event = new Event{stream, queue_of(stream).end(), queue_of(stream).clock};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* from, void* to, DeviceIndex) const override {
    auto *first = static_cast<Event*>(from), *second = static_cast<Event*>(to);
    Lock lock(*mutex);
    for (Event* event : {first, second})
      TORCH_CHECK(queue_of(event->stream).done >= event->mark, "SIM error: device not ready");
    return second->time - first->time;
  }
  void block(void* handle, const Stream& stream) const override {
    Lock lock(*mutex);
    auto* event = static_cast<Event*>(handle);
    if (event) queue_of(stream).clock = std::max(queue_of(stream).clock, event->time);
    // The default stream has read its sources already.
    if (event && event->stream.id()) queue_of(event->stream).run_to(event->mark);
  }
  bool queryEvent(void* handle) const override {
    Lock lock(*mutex);
    auto* event = static_cast<Event*>(handle);
    return !event || queue_of(event->stream).poll(event->mark);
  }
  void synchronizeEvent(void* handle) const override {
    Lock lock(*mutex);
    ++waits;
    if (auto* event = static_cast<Event*>(handle)) queue_of(event->stream).run_to(event->mark);
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    device_memory.recordStream(pointer, stream);
  }
};

// Generators

// A CPU generator under another name. It draws other numbers than the CPU's from the same seed.
struct Generator : c10::GeneratorImpl {
  static constexpr uint64_t SALT = 0x5EED5EED;
  at::Generator inner = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ SALT);

  explicit Generator(DeviceIndex index) : GeneratorImpl(Device(SIM, index), ON_SIM) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return inner.current_seed() ^ SALT; }
  uint64_t seed() override { return inner.seed() ^ SALT; }
  void set_offset(uint64_t offset) override { inner.set_offset(offset); }
  uint64_t get_offset() const override { return inner.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    inner.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return inner.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* clone = new Generator(device_.index());
    clone->inner = inner.clone();
    return clone;
  }
};

at::Generator& default_generator(DeviceIndex index) {
  static auto* all = new std::array<at::Generator, COUNT>{
      at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return all->at(index < 0 ? current_device : index);
}

// Stands in for the CPU's default generator while a kernel runs: some take no other.
struct Drawing {
  explicit Drawing(const at::Generator& generator) : own(generator.get<Generator>()->inner) {
    exchange();
  }
  ~Drawing() { exchange(); }
  void exchange() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    Tensor state = cpu.get_state();
    cpu.set_state(own.get_state());
    own.set_state(state);
  }
  at::Generator own;
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return started; }
  DeviceIndex deviceCount() const override { return COUNT; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index < 0 ? current_device : index);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// The operators that handle memory

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(Device(SIM, index_of(device)));
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_generic(sizes, &device_memory, ON_SIM, type, format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(Device(SIM, index_of(device)));
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, ON_SIM, type);
}

void make_room(const Tensor& tensor) {
  size_t size = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(tensor);
  return tensor;
}

Tensor& set_part(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                 IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  strides.empty() ? inner->set_sizes_contiguous(sizes) : inner->set_sizes_and_strides(sizes, strides);
  make_room(tensor);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_part(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& to) {
  return set_part(tensor, to.storage(), to.storage_offset(), to.sizes().vec(), to.strides().vec());
}

Tensor& set_empty(Tensor& tensor) { return set_tensor(tensor, tensor.new_empty({0})); }

void record_stream(Tensor& tensor, Stream stream) {
  device_memory.recordStream(tensor.storage().data_ptr(), stream);
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  Stream stream = current_stream((from.is_cpu() ? to : from).device().index());
  Tensor source = on_host(from), target = on_host(to);
  if (non_blocking && to.is_cpu() && is_pinned(to.const_data_ptr())) {
    Lock lock(*mutex);
    ++launches;
    Held unread = stream.id() ? block_of(from.storage().data_ptr()) : nullptr;
    if (unread) ++unread->readers;
    queue_of(stream).clock += to.nbytes() / 1e7;
    queue_of(stream).copies.push_back({unread ? source : source.clone(), target, unread});
    return to;
  }
  launch(stream.device_index());
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) wait_for(stream);
  target.copy_(source);
  return to;
}

// All other operators

// Replaces each tensor within a value.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& f) {
  if (value.isTensor()) return value.toTensor().defined() ? f(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t n = 0; n < list.size(); ++n) list.set(n, map_tensors(list.get(n), f));
  return list;
}

// Tells whether CUDA would do a `_foreach` operator in one go, and not tensor by tensor.
bool is_one_launch(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Tensor> first;
  for (const auto& argument : arguments) {
    if (!argument.isTensorList()) continue;
    auto list = argument.toTensorVector();
    if (first.empty()) first = list;
    if (list.size() != first.size()) return false;
    auto& typical = name == "aten::_foreach_copy_" ? list : first;
    for (size_t n = 0; n < list.size(); ++n)
      if (list[n].device() != first[0].device() || list[n].dtype() != typical[0].dtype() ||
          list[n].sizes() != first[n].sizes() || list[n].strides() != first[n].strides() ||
          !list[n].is_non_overlapping_and_dense())
        return false;
  }
  return true;
}

// One call of a CPU kernel for the device.
class Call {
 public:
  explicit Call(const std::string& name) : name(name) {}

  Tensor lend(const Tensor& tensor, bool may_be_on_host) {
    if (tensor.is_cpu() && may_be_on_host) return tensor;
    if (!device && !tensor.is_cpu()) device = tensor.device();
    TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but ",
                name, " found ", tensor.device(), " and ", device.value_or(Device(SIM)));
    auto& storage = host_storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = host_storage(tensor.storage());
    Tensor alias = over(storage, tensor);
    lent[alias.unsafeGetTensorImpl()] = {alias, tensor};
    return alias;
  }

  // Follows the kernel where it has resized an `out` argument.
  void take_back() {
    for (auto& [_, pair] : lent) {
      auto& [alias, tensor] = pair;
      if (alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) continue;
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
      make_room(tensor);
      if (alias.const_data_ptr() != tensor.const_data_ptr()) on_host(tensor).copy_(alias);
    }
  }

  Tensor bring_home(const Tensor& result, bool is_view) {
    if (is_view) return over(lent.begin()->second.second.storage(), result);
    if (auto found = lent.find(result.unsafeGetTensorImpl()); found != lent.end())
      return found->second.second;
    Tensor made = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
    on_host(made).copy_(result);
    return made;
  }

  optional<Device> device;

 private:
  const std::string& name;
  std::map<c10::StorageImpl*, c10::Storage> host_storages;
  std::map<c10::TensorImpl*, std::pair<Tensor, Tensor>> lent;  // each alias, and its original
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  size_t count = schema.arguments().size(), first = stack->size() - count;
  if (name.starts_with("aten::_foreach_") && !is_one_launch(name, torch::jit::last(*stack, count)))
    return op.redispatchBoxed(ON_CPU, stack);  // The CPU's kernel is a loop, for any device.
  if (name == "aten::_amp_foreach_non_finite_check_and_unscale_")
    for (const Tensor& gradient : (*stack)[first].toTensorVector())
      TORCH_CHECK(gradient.scalar_type() != at::kBFloat16, name, " not implemented for 'BFloat16'");

  Call call(name);
  optional<at::Generator> generator;
  for (size_t n = 0; n < count; ++n) {
    const auto& parameter = schema.arguments()[n];
    c10::IValue& value = (*stack)[first + n];
    bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
    bool are_indices = parameter.name() == "indices" && value.isList();
    if (value.isDevice()) call.device = Device(SIM, index_of(value.toDevice()));
    if (value.isDevice()) value = Device(c10::kCPU);
    if (value.isGenerator()) generator = std::exchange(value, c10::IValue()).toGenerator();
    value = map_tensors(value, [&](const Tensor& tensor) {
      return call.lend(tensor, are_indices || (!is_written && tensor.dim() == 0));
    });
  }
  TORCH_CHECK(call.device && (!generator || generator->device().type() == SIM),
              "Expected a generator of the same device type as the tensors, in ", name);

  DeviceIndex index = call.device->index();
  const auto* aliased = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  bool is_view = aliased && !aliased->isWrite();
  if (!is_view && name != "aten::_local_scalar_dense") launch(index);
  bool has_mask = name == "aten::index" && [&] {
    bool found = false;
    map_tensors((*stack)[first + 1], [&](const Tensor& t) { return found |= t.dtype() == at::kBool, t; });
    return found;
  }();
  bool sizes_by_value = name == "aten::index" ? has_mask : op.hasTag(at::Tag::dynamic_output_shape);
  if (sizes_by_value || op.hasTag(at::Tag::data_dependent_output)) wait_for(current_stream(index));
  {
    optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      drawing.emplace(generator.value_or(default_generator(index)));
    op.redispatchBoxed(ON_CPU, stack);
  }
  call.take_back();
  for (size_t n = first; n < stack->size(); ++n)
    (*stack)[n] = map_tensors((*stack)[n], [&](const Tensor& t) { return call.bring_home(t, is_view); });
}

void register_operators() {
  auto& library = *new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_part);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", record_stream);
  library.impl("_copy_from", copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1))
      continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.name.starts_with("aten::_foreach_") ||
        name.name == "aten::convolution" || name.name == "aten::convolution_backward")
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

}  // namespace

TORCH_LIBRARY(sim, library) {
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
}

extern "C" {

void sim_register() {
  c10::impl::registerDeviceGuard(SIM, new Guard);
  c10::SetAllocator(SIM, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
  pthread_atfork([] { mutex->lock(); }, [] { mutex->unlock(); }, [] {
    mutex = new std::recursive_mutex;
    in_bad_fork = in_bad_fork || started;
  });
}

void sim_start() { started = true; }
int64_t sim_is_started() { return started && !in_bad_fork; }
int64_t sim_is_in_bad_fork() { return in_bad_fork; }
int64_t sim_waits() { return waits; }
int64_t sim_launches() { return launches; }
void sim_set_cap(int64_t index, int64_t size) { memories[index].cap = size; }

int64_t sim_pin(const char* address, int64_t size) {
  Lock lock(*mutex);
  return !pinned.emplace(address, size).second;
}

int64_t sim_unpin(const char* address) {
  Lock lock(*mutex);
  for (auto& [_, queue] : queues) queue.run_to(queue.end());
  return !pinned.erase(address);
}

int64_t sim_pinned_bytes() {
  Lock lock(*mutex);
  int64_t sum = 0;
  for (auto& [_, size] : pinned) sum += size;
  return sum;
}
}
