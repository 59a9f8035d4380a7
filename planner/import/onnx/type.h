// ONNX's element types.
#pragma once

#include <cstdint>
#include <string>

#include "schema/dtype.h"

namespace memplan::onnx {

// A DType, or one of the types that pack several elements into a byte.
class Type {
 public:
  // Implicit, so that a DType serves wherever a Type is wanted.
  Type(DType dtype = DType::kF32);

  // By its number in TensorProto.DataType, as attributes such as Cast's `to`
  // hold it. Refuses strings and numbers that it does not know.
  static Type FromCode(int64_t code);

  int code() const { return code_; }
  int bits() const { return bits_; }
  bool packed() const { return bits_ < 8; }
  // That of its storage: kU8 if it is packed.
  DType dtype() const { return dtype_; }
  std::string name() const;

  bool operator==(const Type&) const = default;

 private:
  int code_ = 0;
  int bits_ = 0;
  DType dtype_;
};

}  // namespace memplan::onnx
