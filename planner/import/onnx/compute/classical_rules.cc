// The results of ai.onnx.ml's operators: trees, linear models, support vector
// machines and the preparation of their features.

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// An input of one axis is one sample.
int64_t SampleCount(const OnnxCall& call) {
  const Dims& x = RankedShape(call, 0, 1);
  return x.size() == 1 ? 1 : x[0];
}

void DeclareScores(OnnxCall& call, int64_t columns, size_t index = 0) {
  call.Declare(index, DType::kF32, {SampleCount(call), columns});
}

// Declares a classifier's first result, and gives the number of its classes.
int64_t DeclareLabels(OnnxCall& call, llvm::StringRef labels) {
  if (call.TextCount("classlabels_strings") > 0) {
    Refuse(
        "its labels are strings, which have no fixed size; train or convert "
        "the model with integer labels");
  }
  call.Declare(0, DType::kI64, {SampleCount(call)});
  return std::ssize(call.Ints(labels));
}

void SizeLabelEncoder(OnnxCall& call) {
  Type type = DType::kI64;
  if (call.HasAttribute("values_tensor")) {
    type = call.TensorAttribute("values_tensor").type;
  } else if (call.HasAttribute("values_floats")) {
    type = DType::kF32;
  } else if (!call.HasAttribute("values_int64s")) {
    Refuse(
        "its values are strings, which have no fixed size; cut the model so "
        "that it gives numbers");
  }
  call.Declare(0, type, call.Shape(0));
}

}  // namespace

void AddClassicalRules(Rules& rules) {
  rules.AddPlanned("ai.onnx.ml.Binarizer ai.onnx.ml.Imputer", DeclareLikeInput);
  rules.AddPlanned(
      "ai.onnx.ml.Normalizer ai.onnx.ml.Scaler",
      [](OnnxCall& call) { call.Declare(0, DType::kF32, call.Shape(0)); });
  rules.AddPlanned("ai.onnx.ml.ArrayFeatureExtractor", [](OnnxCall& call) {
    Dims shape = RankedShape(call, 0, 1);
    if (shape.size() == 1) shape.insert(shape.begin(), 1);
    shape.back() = ElementCount(call.Shape(1));
    call.DeclareShape(shape);
  });
  rules.AddPlanned("ai.onnx.ml.FeatureVectorizer", [](OnnxCall& call) {
    DeclareScores(call, CheckedSum(call.Ints("inputdimensions")));
  });
  rules.AddPlanned("ai.onnx.ml.LabelEncoder", SizeLabelEncoder);
  rules.AddPlanned("ai.onnx.ml.OneHotEncoder", [](OnnxCall& call) {
    Dims shape = call.Shape(0);
    shape.push_back(std::ssize(call.Ints("cats_int64s")) +
                    static_cast<int64_t>(call.TextCount("cats_strings")));
    call.Declare(0, DType::kF32, shape);
  });
  rules.AddPlanned("ai.onnx.ml.LinearRegressor", [](OnnxCall& call) {
    DeclareScores(call, call.Int("targets", 1));
  });
  rules.AddPlanned("ai.onnx.ml.SVMRegressor",
                   [](OnnxCall& call) { DeclareScores(call, 1); });
  rules.AddPlanned("ai.onnx.ml.TreeEnsembleRegressor", [](OnnxCall& call) {
    DeclareScores(call, call.Int("n_targets", 1));
  });
  rules.AddPlanned("ai.onnx.ml.TreeEnsemble", [](OnnxCall& call) {
    call.DeclareShape({SampleCount(call), call.Int("n_targets", 1)});
  });
  rules.AddPlanned("ai.onnx.ml.LinearClassifier", [](OnnxCall& call) {
    DeclareScores(call, DeclareLabels(call, "classlabels_ints"), 1);
  });
  rules.AddPlanned("ai.onnx.ml.TreeEnsembleClassifier", [](OnnxCall& call) {
    DeclareScores(call, DeclareLabels(call, "classlabels_int64s"), 1);
  });
  rules.AddPlanned("ai.onnx.ml.SVMClassifier", [](OnnxCall& call) {
    const int64_t classes = DeclareLabels(call, "classlabels_ints");
    // Without probabilities, support vectors score each pair of classes.
    const bool pairs = classes > 2 && call.Reals("prob_a").empty() &&
                       CheckedSum(call.Ints("vectors_per_class")) > 0;
    DeclareScores(call, pairs ? classes * (classes - 1) / 2 : classes, 1);
  });
  // Its maps only put a label to each column of the scores.
  rules.AddView("ai.onnx.ml.ZipMap",
                [](OnnxCall& call) { call.ReturnValue(call.ValueOf(0)); });
}

}  // namespace memplan::onnx
