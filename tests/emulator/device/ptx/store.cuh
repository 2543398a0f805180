#pragma once

namespace warpsmith::ptx {

template <int N>
void store_words(void* global, const uint32_t (&words)[N]) {
  if (reinterpret_cast<uintptr_t>(global) % sizeof(words) != 0) __builtin_trap();
  std::memcpy(global, words, sizeof(words));
}

}  // namespace warpsmith::ptx
