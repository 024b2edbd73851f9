// A PrivateUse1 device whose memory is host memory and whose kernels are the CPU's. standin.py drives it.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <mutex>
#include <set>

// Counters and switches, which standin.py reads and writes through ctypes.
extern "C" {
struct State {
  int64_t waits, memory_cap, refuse_float64, device_asserts, asserted;
} standin_state;
}

namespace {
using at::Tensor;
using torch::jit::Stack;
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1), kHostKeys(c10::DispatchKey::CPU);
State& state = standin_state;

void check_alive() {
  if (state.asserted)
    throw c10::AcceleratorError({__func__, "standin.cpp", __LINE__}, 710,
                                "standin error: device-side assert triggered");
}

// A non-blocking copy to the host arrives as late as it may: at the next wait, or when the device reads from the host.
struct LateCopies {
  std::mutex lock;
  std::vector<std::pair<Tensor, Tensor>> queue;  // where to, and the values

  void add(const Tensor& to, const Tensor& values) {
    std::lock_guard held(lock);
    queue.emplace_back(to, values);
  }
  void deliver() {
    std::lock_guard held(lock);
    at::AutoDispatchBelowADInplaceOrView below;
    for (auto& [to, values] : queue) to.copy_(values);
    queue.clear();
  }
};
auto* const late_copies = new LateCopies;

void wait_for_device() {
  check_alive();
  ++state.waits;
  late_copies->deliver();
}

// Memory

struct Allocator final : c10::DeviceAllocator {
  struct Block { void* data; size_t size; };
  static inline std::mutex lock;
  static inline c10::CachingAllocator::Stat bytes;

  static int64_t capacity() { return state.memory_cap ? state.memory_cap : int64_t{16} << 30; }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard held(lock);
    bytes.decrease(block->size);
    c10::free_cpu(block->data);
  }
  c10::DataPtr allocate(size_t size) override {
    size = (size + 511) / 512 * 512;  // as CUDA's allocator rounds
    std::lock_guard held(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes.current + int64_t(size) <= capacity(),
                     "standin out of memory. Tried to allocate ", size, " bytes, with ", bytes.current, " of ",
                     capacity(), " in use.");
    auto* block = new Block{c10::alloc_cpu(size), size};
    bytes.increase(size);
    return {block->data, block, release, kDevice};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {std::max<int64_t>(0, capacity() - bytes.current), capacity()};
  }
  void resetPeakStats(c10::DeviceIndex) override { bytes.reset_peak(); }
  void resetAccumulatedStats(c10::DeviceIndex) override { bytes.reset_accumulated(); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
};
auto* const allocator = new Allocator;

// Plain host memory, which is only known to be pinned.
struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex lock;
  static inline auto* const blocks = new std::set<const void*>;

  static bool owns(const void* data) {
    std::lock_guard held(lock);
    return blocks->contains(data);
  }
  static void release(void* data) {
    std::lock_guard held(lock);
    blocks->erase(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    std::lock_guard held(lock);
    if (data) blocks->insert(data);
    return {data, data, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};
auto* const pinned_allocator = new PinnedAllocator;

at::ScalarType allowed(std::optional<at::ScalarType> wanted) {
  auto dtype = c10::dtype_or_default(wanted);
  TORCH_CHECK_TYPE(!state.refuse_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "Cannot convert a standin Tensor to float64 dtype as the device doesn't support float64.");
  return dtype;
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, allocator, kDeviceKeys, allowed(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, allocator, kDeviceKeys, allowed(dtype));
}

// One device with one stream, on which every kernel has finished when it returns

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { synchronizeDevice(0); }
  void synchronizeStream(const c10::Stream&) const override { synchronizeDevice(0); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {  // FSDP frees weights so
    auto data = size ? allocator->allocate(size) : c10::DataPtr(nullptr, kDevice);
    if (size && storage.nbytes()) std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

// Kernels

// A CPU tensor over the same bytes, so that kernels write in place and nothing needs to be copied back.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  auto owner = tensor.storage();
  auto data = c10::InefficientStdFunctionContext::makeDataPtr(owner.mutable_data(), [owner](void*) {}, at::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kHostKeys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  check_alive();
  at::AutoDispatchBelowADInplaceOrView below;
  if (to.is_cpu() && non_blocking) {
    late_copies->add(to, on_host(from).clone());
    return to;
  }
  if (to.is_cpu()) wait_for_device();
  if (from.is_cpu()) late_copies->deliver();
  on_host(to).copy_(on_host(from));
  return to;
}

// The value with `change` applied to each tensor in it.
c10::IValue mapped(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, mapped(list.get(i), change));
  return list;
}

// Where CUDA's kernel would assert, poison the device and return rubbish: the error comes from the next operation.
void imitate_assert(const std::string& name, c10::IValue* args) {
  bool bce = name == "aten::binary_cross_entropy";
  for (int i = 0; i < (bce ? 2 : name == "aten::multinomial"); ++i) {
    auto input = args[i].toTensor();
    if ((input.ge(0) & (bce ? input.le(1) : input.isfinite())).all().item<bool>()) continue;
    state.asserted = true;
    args[i] = at::ones_like(input);
  }
}

// The device has a random stream of its own, which takes the place of the CPU's while a kernel draws.
Tensor rng_state() {
  static const Tensor* kept = new Tensor(at::detail::createCPUGenerator().get_state());
  return *kept;
}

void swap_rng() {
  auto generator = at::detail::getDefaultCPUGenerator();
  auto other = generator.get_state();
  generator.set_state(rng_state());
  std::memcpy(rng_state().data_ptr(), other.data_ptr(), other.nbytes());
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto* returned = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool is_view = returned && !returned->isWrite();
  if (is_view || name == "aten::resize_" || name == "aten::set_" || name == "aten::is_set_to")
    return op.redispatchBoxed(kHostKeys, stack);  // views and the like, whose CPU kernels suit any storage

  check_alive();
  at::AutoDispatchBelowADInplaceOrView below;
  const size_t first = stack->size() - schema.arguments().size();
  std::vector<std::pair<Tensor, Tensor>> written;  // on the device, and its alias
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    auto& value = (*stack)[first + i];
    const auto* alias = schema.arguments()[i].alias_info();
    const bool writes = (alias && alias->isWrite()) || name.starts_with("c10d::");
    const bool indices = value.isOptionalTensorList();
    if (value.isDevice()) value = c10::Device(at::kCPU);
    value = mapped(value, [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_privateuseone() || indices || (tensor.dim() == 0 && !writes),
                  "Expected all tensors to be on the same device, but found at least two devices, ", kDevice, " and ",
                  tensor.device(), "! (argument ", schema.arguments()[i].name(), " of ", name, ")");
      return writes ? written.emplace_back(tensor, on_host(tensor)).second : on_host(tensor);
    });
  }
  // item, equal, nonzero and the like. Indexing by a mask is counted by the nonzero that it calls.
  if (op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index"))
    wait_for_device();
  if (state.device_asserts) imitate_assert(name, stack->data() + first);
  {
    const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
    if (draws) swap_rng();
    auto restore = c10::make_scope_exit([&] { if (draws) swap_rng(); });
    op.redispatchBoxed(kHostKeys, stack);
  }
  for (auto& [tensor, alias] : written) {  // an out= argument that the kernel resized
    const bool same_shape = alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides();
    if (same_shape && alias.data_ptr() == tensor.data_ptr()) continue;
    on_host(tensor.resize_(alias.sizes())).copy_(alias.clone());
  }
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = mapped((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, alias] : written)
        if (alias.is_same(result)) return tensor;
      auto moved = at::empty_like(result, result.options().device(kDevice));
      on_host(moved).copy_(result);
      return moved;
    });
}

// Autocast, with CUDA's lists of operations

template <bool lower>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto dtype = lower ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
    *value = mapped(*value, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
  op.callBoxed(stack);
}

template <void (*kernel)(const c10::OperatorHandle&, Stack*)>
void implement(torch::Library& library, std::initializer_list<const char*> names) {
  for (std::string name : names) {
    if (auto comma = name.find(", "); comma != name.npos) name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}
}  // namespace

TORCH_LIBRARY(standin, m) {
  c10::SetAllocator(kType, allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("rng_state", rng_state);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  // These have default kernels that would win over the fallback, and that fail or are slow.
  implement<run_on_host>(m, {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>()); }

// Collectives go to gloo, over the aliases. Replacing torch's own kernels is meant, so its warning is dropped.
TORCH_LIBRARY_IMPL(c10d, PrivateUse1, m) {
  struct : c10::WarningHandler { void process(const c10::Warning&) override {} } quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  implement<run_on_host>(m, {"allreduce_", "allgather_", "broadcast_", "barrier"});
  implement<run_on_host>(m, {"_allgather_base_", "_reduce_scatter_base_", "reduce_scatter_", "scatter_"});
}

#define NAME(...) #__VA_ARGS__,
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  implement<autocast<true>>(m, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  implement<autocast<false>>(m, {AT_FORALL_FP32(NAME) AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
