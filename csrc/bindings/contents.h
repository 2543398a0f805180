// Tells whether some dictionaries, lists and tensors have changed. A replayed CUDA graph asks that
// of a whole model at every call, and in Python the answer can take as long as the graph does.
#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/python_variable.h>

#include <vector>

namespace warpsmith::binding {

// As _Contents in models/_fingerprint.py.
class Contents {
 public:
  Contents(const pybind11::list& containers, const pybind11::list& tensors)
      : containers_(containers), tensors_(tensors) {
    read(facts_, [&](PyObject* value) { held_.append(pybind11::handle(value)); });
  }

  bool is_same() const {
    std::vector<intptr_t> facts;
    facts.reserve(facts_.size());
    read(facts, [](PyObject* /*value*/) {});
    return facts == facts_;
  }

 private:
  template <class Visit>
  void read(std::vector<intptr_t>& facts, Visit visit) const {
    const auto note = [&](PyObject* value) {
      facts.push_back(reinterpret_cast<intptr_t>(value));
      visit(value);
    };
    for (const pybind11::handle container : containers_) {
      if (PyDict_Check(container.ptr())) {
        PyObject* value = nullptr;
        for (Py_ssize_t place = 0; PyDict_Next(container.ptr(), &place, nullptr, &value);)
          note(value);
      } else {
        for (const auto value : pybind11::reinterpret_borrow<pybind11::list>(container))
          note(value.ptr());
      }
      facts.push_back(0);
    }
    for (const pybind11::handle object : tensors_) {
      const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
      facts.push_back(reinterpret_cast<intptr_t>(tensor.const_data_ptr()));
      facts.push_back(static_cast<intptr_t>(tensor.scalar_type()));
      facts.insert(facts.end(), tensor.sizes().begin(), tensor.sizes().end());
      facts.insert(facts.end(), tensor.strides().begin(), tensor.strides().end());
    }
  }

  pybind11::list containers_;
  pybind11::list tensors_;
  pybind11::list held_;  // so that no other object takes a value's address
  std::vector<intptr_t> facts_;
};

}  // namespace warpsmith::binding
