// The self-check's comparison, and the words for a machine that cannot run the kernels.
#include <gtest/gtest.h>

#include "kernels/runtime/devices.h"
#include "verify/compare.h"

namespace warpsmith {
namespace {

TEST(Compare, RejectsNanZerosAndOneWrongElement) {
  verify::Expected expected;
  for (int i = 0; i < 1000000; ++i) expected.add(1.0 / (1 + i % 977), 0);
  const auto mismatches = [&](const std::vector<double>& found) {
    return verify::compare(found, expected, DType::kBFloat16).mismatches;
  };
  std::vector<double> found = expected.values;
  EXPECT_EQ(mismatches(found), 0);
  found[976] *= 1.05;
  EXPECT_EQ(mismatches(found), 1);
  found[976] = std::nan("");
  EXPECT_EQ(mismatches(found), 1);
  EXPECT_EQ(mismatches(std::vector<double>(found.size())), found.size());
}

TEST(Complaints, NameBothVersions) {
  const auto mentions = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  EXPECT_EQ(driver_complaint(13000, 13020), "");
  EXPECT_PRED2(mentions, driver_complaint(12040, 13000), "supports CUDA 12.4");
  EXPECT_PRED2(mentions, driver_complaint(12040, 13000), "built with CUDA 13.0");
  EXPECT_PRED2(mentions, architecture_complaint(61), "compute capability 6.1");
  EXPECT_PRED2(mentions, architecture_complaint(61), "built for ");
}

}  // namespace
}  // namespace warpsmith
