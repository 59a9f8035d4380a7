// All that the suite knows of a backend. To test another, implement Device and
// list it in Devices().
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/core/backend.h"

namespace memplan::conformance {

// The end of an allocation past which an access should fault, if the device
// can arrange it. An allocation fenced at its start is kWorkspaceAlignment
// aligned; one fenced at its end, to any power of two up to that which divides
// its size.
enum class Fence : uint8_t { kStart, kEnd };

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  // Why its tests must be skipped here; empty if they can run. Ask this first.
  virtual std::string Absence() const { return ""; }
  // Whether it has the backward primitives.
  virtual bool trains() const { return true; }
  virtual bool convolves_integers() const { return true; }

  virtual std::unique_ptr<Backend> MakeBackend() const = 0;
  virtual std::shared_ptr<std::byte> Upload(std::span<const uint8_t> bytes,
                                            Fence fence) const = 0;
  virtual void Download(const std::byte* memory,
                        std::span<uint8_t> bytes) const = 0;
};

std::vector<const Device*> Devices();
// Those, and CPUs that lack the optional instructions for bytes.
std::vector<const Device*> IntegerDevices();

}  // namespace memplan::conformance
