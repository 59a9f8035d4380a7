#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "runtime/session/names.h"
#include "runtime/session/peers.h"

namespace memplan {

// A session's way to the other ranks. An executor keeps its transport for life,
// while a rank can have only one at a time, so this stands between them.
class RankLink final : public Transport {
 public:
  // Words a failed run for the other ranks.
  using Explainer = std::function<llvm::Error(const Status&)>;

  void set_explainer(Explainer explain) { explain_ = std::move(explain); }

  llvm::Error Connect(Peers& peers, Backend& backend) {
    peers_ = &peers;
    uses_library_ = std::string_view(peers.world().name()) != "threads";
    return ToError(peers.world().Connect(peers.rank(), backend, transport_));
  }
  void Disconnect() { transport_.reset(); }

  // As Backend::in_library, for the rank's own thread.
  bool in_library() const { return in_library_; }

  Status Start(const Call& call) noexcept override {
    return Pass([&] { return transport_->Start(call); });
  }
  Status Complete(uint32_t stream) noexcept override {
    return Pass([&] { return transport_->Complete(stream); });
  }
  Status Record(uint32_t stream, uint32_t event) noexcept override {
    return Pass([&] { return transport_->Record(stream, event); });
  }
  Status Wait(uint32_t stream, uint32_t event) noexcept override {
    return Pass([&] { return transport_->Wait(stream, event); });
  }
  bool enqueues() const noexcept override {
    return transport_ && transport_->enqueues();
  }
  Status AwaitReplay() noexcept override {
    return Pass([&] { return transport_->AwaitReplay(); });
  }
  Status Finish(Status status) noexcept override {
    // Before the transport tells them, which knows no step's name.
    if (!status.ok() && status.code != Code::kRankLost && peers_ != nullptr) {
      JobFailure::Of(explain_(status), peers_->rank())
          .Announce(peers_->world());
    }
    return Pass([&] { return transport_->Finish(status); });
  }

 private:
  template <typename Callable>
  Status Pass(const Callable& call) noexcept {
    if (!transport_) return {Code::kBadArgument, "the rank is not connected"};
    in_library_ = uses_library_;
    const Status status = call();
    in_library_ = false;
    return status;
  }

  Explainer explain_;
  Peers* peers_ = nullptr;
  std::unique_ptr<Transport> transport_;
  bool uses_library_ = false;
  bool in_library_ = false;
};

}  // namespace memplan
