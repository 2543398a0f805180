#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <stdexcept>

namespace warpsmith {

// A vector that lives on the stack, since a small op's host time has no room for the heap.
template <class T, int Capacity>
class SmallVector {
 public:
  // Not defaulted: `{}` would then zero the unused storage.
  SmallVector() {}  // NOLINT(modernize-use-equals-default)
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(const T* first, const T* last) { assign(first, last); }
  SmallVector(const SmallVector& other) { assign(other.begin(), other.end()); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other.begin(), other.end());
    return *this;
  }

  void push_back(const T& item) {
    if (size_ == Capacity) throw std::length_error("warpsmith: too many dimensions");
    items_[size_++] = item;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](int i) { return items_[i]; }
  const T& operator[](int i) const { return items_[i]; }
  T& back() { return items_[size_ - 1]; }
  const T& back() const { return items_[size_ - 1]; }
  T* begin() { return items_.data(); }
  T* end() { return begin() + size_; }
  const T* begin() const { return items_.data(); }
  const T* end() const { return begin() + size_; }

  bool operator==(const SmallVector& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const SmallVector& other) const { return !(*this == other); }

 private:
  void assign(const T* first, const T* last) {
    size_ = 0;
    for (; first != last; ++first) push_back(*first);
  }

  std::array<T, Capacity> items_;
  int size_ = 0;
};

}  // namespace warpsmith
