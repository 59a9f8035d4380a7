// A product that no library takes as it stands, as steps that the backend has:
//
//   1. Copies unpack the weight, and lay operands out as cuDNN wants them.
//   2. The plain product.
//   3. A sum with the addend, and a chain for the activation.
//
// What passes between them is staged at the start of the stream's workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/core/backend.h"

namespace memplan::cuda {

// Whether it is a product with an addend, an activation or a packed weight.
// Neither the libraries nor our own kernels look at those.
bool IsTunedForCpu(const Call& call);

class Decomposition {
 public:
  using Operands = std::array<TensorRef, ConvOp::kCount>;

  // Of a kMatmul or kConv that has work to do.
  explicit Decomposition(const Call& whole);

  size_t size() const { return parts_.size(); }
  // Which part is the plain product.
  size_t product() const { return product_; }
  // A multiple of kWorkspaceAlignment.
  int64_t staged_bytes() const { return staged_bytes_; }

  // The result borrows `operands`. Until there are addresses, `staged` is null.
  Call PartOf(const Call& whole, size_t index, std::byte* staged,
              Operands& operands) const noexcept;

 private:
  using Dims = std::vector<int64_t>;

  struct View {
    // The whole step's operand that it lies in, or else it is staged.
    std::optional<size_t> operand;
    // From that operand's first element, or from the first staged byte.
    int64_t offset = 0;
    DType dtype = DType::kF32;
    Dims shape;
    Dims strides;
    Access access = Access::kRead;
  };

  struct Part {
    Op op;
    const fb::Attributes* attributes;
    // The last is the result.
    std::vector<View> views;
  };

  static View ViewOf(const Call& whole, size_t operand);
  static bool SuitsCudnn(const Call& whole, const View& view,
                         bool channels_last);

  // Room for `count` elements.
  View Stage(View like, int64_t count);
  View StageDense(View like, bool channels_last);
  View Unpack(const Call& whole);
  void Add(Op op, const fb::Attributes* attributes, std::vector<View> views);

  std::vector<Part> parts_;
  size_t product_ = 0;
  int64_t staged_bytes_ = 0;
};

}  // namespace memplan::cuda
