#pragma once

namespace warpsmith::ptx {

inline void load_streaming(uint32_t (&words)[4], const void* global) {
  std::memcpy(words, global, sizeof(words));
}

}  // namespace warpsmith::ptx
