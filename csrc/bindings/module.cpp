// The Python module: a short way into the dispatcher for eager calls, and the state that Python and
// the ops share. Loading it also registers every family's kernels.
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/attention.h"
#include "bindings/backend.h"
#include "bindings/call.h"
#include "bindings/contents.h"
#include "bindings/criterion.h"
#include "kernels/runtime/devices.h"

namespace warpsmith::binding {
namespace {

namespace py = pybind11;

// An op, called with every argument by position. It takes only the plainest Python value for each;
// given anything else, or a tensor that is not on a GPU, it returns None and Python takes over.
class EagerOp {
 public:
  explicit EagerOp(const std::string& name)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(("warpsmith::" + name).c_str(), "")) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      const auto optional = argument.real_type()->cast<c10::OptionalType>();
      const auto type = optional ? optional->getElementType() : argument.real_type();
      const auto list = type->cast<c10::ListType>();
      parameters_.push_back(
          {(list ? list->getElementType() : type)->kind(), optional != nullptr, list != nullptr});
    }
  }

  // A plain C function, since pybind11's way in would be felt in a small op's time.
  static py::object as_function(const std::string& name) {
    static PyMethodDef definition{"eager_op", reinterpret_cast<PyCFunction>(enter), METH_FASTCALL,
                                  nullptr};
    const py::capsule op(new EagerOp(name), [](void* own) { delete static_cast<EagerOp*>(own); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, op.ptr()));
  }

 private:
  static PyObject* enter(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    const auto* op = static_cast<const EagerOp*>(PyCapsule_GetPointer(capsule, nullptr));
    return op->call(arguments, count).release().ptr();
    END_HANDLE_TH_ERRORS
  }

  py::object call(PyObject* const* arguments, size_t count) const {
    if (count != parameters_.size()) return py::none();
    torch::jit::Stack stack;
    stack.reserve(parameters_.size());
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!push(parameters_[i], arguments[i], stack)) return py::none();
    }
    if (!is_on_gpu(stack[0]) || current_backend() == Backend::kReference) return py::none();
    {
      const py::gil_scoped_release released;
      op_.callBoxed(stack);
    }
    if (stack.size() == 1) return py::cast(std::move(stack[0]).toTensor());
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = py::cast(std::move(stack[i]).toTensor());
    return std::move(results);
  }

  struct Parameter {
    c10::TypeKind kind;
    bool optional;
    bool is_list;  // of that kind
  };

  static bool is_on_gpu(const c10::IValue& first) {
    if (first.isTensor()) return first.toTensor().is_cuda();
    return !first.toListRef().empty() && is_on_gpu(first.toListRef().front());
  }

  static std::optional<int64_t> as_integer(PyObject* object) {
    if (!PyLong_CheckExact(object)) return std::nullopt;
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? std::optional(value) : std::nullopt;
  }

  static bool push_integers(PyObject* object, torch::jit::Stack& stack) {
    const bool is_sequence = PyTuple_Check(object) || PyList_Check(object);
    c10::List<int64_t> values;
    for (Py_ssize_t i = 0; i < (is_sequence ? PySequence_Fast_GET_SIZE(object) : 1); ++i) {
      const auto value = as_integer(is_sequence ? PySequence_Fast_GET_ITEM(object, i) : object);
      if (!value) return false;
      values.push_back(*value);
    }
    stack.emplace_back(std::move(values));
    return true;
  }

  template <class Element>
  static bool push_each(c10::TypeKind kind, PyObject* sequence, torch::jit::Stack& stack) {
    c10::List<Element> values;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i) {
      if (!push({kind, false, false}, PySequence_Fast_GET_ITEM(sequence, i), stack)) return false;
      values.push_back(torch::jit::pop(stack).to<Element>());
    }
    stack.emplace_back(std::move(values));
    return true;
  }

  static bool push_list(c10::TypeKind kind, PyObject* object, torch::jit::Stack& stack) {
    if (kind == c10::TypeKind::IntType || kind == c10::TypeKind::SymIntType)
      return push_integers(object, stack);
    if (!PyTuple_Check(object) && !PyList_Check(object)) return false;
    if (kind == c10::TypeKind::TensorType) return push_each<Tensor>(kind, object, stack);
    return kind == c10::TypeKind::FloatType && push_each<double>(kind, object, stack);
  }

  static bool push(Parameter parameter, PyObject* object, torch::jit::Stack& stack) {
    const auto pushed = [&](auto&& value) {
      stack.emplace_back(std::forward<decltype(value)>(value));
      return true;
    };
    if (object == Py_None) return parameter.optional && pushed(c10::IValue());
    if (parameter.is_list) return push_list(parameter.kind, object, stack);
    const auto integer = as_integer(object);
    switch (parameter.kind) {
      case c10::TypeKind::TensorType:
        return THPVariable_CheckExact(object) && pushed(THPVariable_Unpack(object));
      case c10::TypeKind::IntType:
      case c10::TypeKind::SymIntType:
        return integer && pushed(*integer);
      case c10::TypeKind::NumberType:
        if (integer) return pushed(*integer);
        [[fallthrough]];
      case c10::TypeKind::FloatType:
        return PyFloat_Check(object) && pushed(PyFloat_AS_DOUBLE(object));
      case c10::TypeKind::BoolType:
        return PyBool_Check(object) && pushed(object == Py_True);
      case c10::TypeKind::StringType:
        return PyUnicode_Check(object) && pushed(py::handle(object).cast<std::string>());
      case c10::TypeKind::ScalarTypeType:
        return THPDtype_Check(object) && pushed(reinterpret_cast<THPDtype*>(object)->scalar_type);
      default:
        return false;
    }
  }

  c10::OperatorHandle op_;
  std::vector<Parameter> parameters_;
};

Choice choice_from(const py::tuple& choice) {
  return {static_cast<Backend>(choice[0].cast<int>()), static_cast<Backend>(choice[1].cast<int>()),
          choice[2].cast<uintptr_t>()};
}

void connect(int default_backend, const py::function& ask_choice, const py::function& observe) {
  initialise_backends(static_cast<Backend>(default_backend), [ask_choice] {
    const py::gil_scoped_acquire acquired;
    return choice_from(ask_choice());
  });
  set_observer([observe](const char* op, const char* variant) {
    const py::gil_scoped_acquire acquired;
    observe(op, variant);
  });
}

py::dict finish_description() {
  using py::literals::operator""_a;
  const Description description = std::exchange(thread_description(), {}).value_or(Description());
  py::list kernels;
  for (const KernelReport& kernel : description.kernels) {
    kernels.append(
        py::dict("name"_a = kernel.name, "grid"_a = kernel.blocks, "block"_a = kernel.threads,
                 "cluster"_a = kernel.cluster, "registers"_a = kernel.registers,
                 "shared_memory"_a = kernel.shared_bytes, "local_memory"_a = kernel.local_bytes,
                 "blocks_per_sm"_a = kernel.blocks_per_sm, "occupancy"_a = kernel.occupancy,
                 "limited_by"_a = kernel.limited_by));
  }
  return py::dict("variant"_a = description.variant, "kernels"_a = kernels,
                  "workspace"_a = description.workspace_bytes);
}

std::string device_error(int index) {
  const c10::DeviceGuard guard(c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index)));
  DeviceFacts facts;
  return current_device_facts(facts).message();
}

py::dict device_facts(int index) {
  using py::literals::operator""_a;
  const c10::DeviceGuard guard(c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index)));
  DeviceFacts facts;
  const Status found = current_device_facts(facts);
  if (!found.ok()) throw std::runtime_error(found.message());
  return py::dict(
      "name"_a = facts.name, "compute_capability"_a = facts.compute_capability,
      "sms"_a = facts.sm_count, "shared_memory_per_block"_a = facts.shared_bytes_per_block,
      "has_hopper_kernels"_a = facts.has_hopper_kernels, "has_fp8_mma"_a = facts.has_fp8_mma());
}

// Each has the fields of Crossovers, with a torch.dtype.
void follow_crossovers(const std::vector<py::tuple>& given) {
  std::vector<Crossovers> all;
  all.reserve(given.size());
  for (const py::tuple& own : given) {
    all.push_back({own[0].cast<std::string>(), own[1].cast<std::string>(),
                   dtype_of(reinterpret_cast<THPDtype*>(own[2].ptr())->scalar_type),
                   own[3].cast<bool>(), own[4].cast<std::vector<double>>()});
  }
  set_crossovers(std::move(all));
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("connect", connect);
  module.def("eager_op", EagerOp::as_function);
  module.def("set_choice", [](const py::tuple& choice) { set_choice(choice_from(choice)); });
  module.def("running_node", running_node);
  module.def("current_backend", [] { return static_cast<int>(current_backend()); });
  module.def("declined", [] {
    return py::make_tuple(thread_declined().reason, static_cast<int>(thread_declined().kind));
  });
  module.def("set_observing", set_observing);
  module.def("start_description", [] { thread_description() = Description(); });
  module.def("finish_description", finish_description);
  module.def("device_error", device_error);
  module.def("device_facts", device_facts);
  module.def("follow_crossovers", follow_crossovers);
  module.def("take_contest", [] {
    const Contest contest = std::exchange(latest_contest(), {});
    return py::make_tuple(contest.kind, contest.flops);
  });
  module.def("pytorch_attends", pytorch_attends);
  module.def("check_earlier_targets", torch::wrap_pybind_function(check_earlier_targets));
  py::class_<Contents>(module, "Contents", py::module_local())
      .def(py::init<py::list, py::list>())
      .def("is_same", &Contents::is_same);
}

}  // namespace warpsmith::binding
