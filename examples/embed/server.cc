// Serves a model from several threads, which share its plan and its weights.
//
// usage: server PLAN WEIGHTS THREADS
//
// A request is a line of standard input with the elements of all the model's
// inputs, f32 or i64, in order. Its answer is a line with the request's number,
// from 1, and the elements of the first output. Answers come as they are ready.

#include <fcntl.h>
#include <memplan/runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <memory>
#include <mutex>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

// Calls a function of the C API, and throws what it reports.
template <typename Function, typename... Arguments>
void Call(Function function, Arguments... arguments) {
  memplan_error error = {sizeof error};
  if (function(arguments..., &error) != MEMPLAN_OK) {
    throw std::runtime_error(error.message);
  }
}

// For the life of the process.
std::span<const std::byte> MapFile(const std::string& path) {
  const size_t bytes = std::filesystem::file_size(path);
  const int file = open(path.c_str(), O_RDONLY);
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (data == MAP_FAILED) throw std::runtime_error(path + ": cannot map it");
  return {static_cast<const std::byte*>(data), bytes};
}

// What all workers share, and only read.
struct Model {
  Model(const std::string& plan_path, const std::string& weights_path) {
    const auto bytes = MapFile(plan_path);
    Call(memplan_load_plan, bytes.data(), bytes.size(), &plan);
    const auto file = MapFile(weights_path);
    Call(memplan_find_weights, plan, 0, file.data(), file.size(), &weights);
    Call(memplan_get_sizes, plan, 0, &sizes);
    Call(memplan_get_entry, plan, 0, 0, &entry);
  }

  const memplan_plan* plan = nullptr;
  const void* weights = nullptr;
  memplan_sizes sizes = {sizeof sizes};
  memplan_entry entry = {sizeof entry};
};

// An instance, and all the memory that it will ever use.
class Worker {
 public:
  explicit Worker(const Model& model) : input_count_(model.entry.input_count) {
    const memplan_options options = {
        .size = sizeof options, .backend = memplan_cpu_backend(), .threads = 1};
    const memplan_region storage =
        Take(memplan_instance_bytes(model.plan, &options), 1);
    memplan_instance* made = nullptr;
    Call(memplan_create, model.plan, &options, storage.data, storage.bytes,
         &made);
    instance_.reset(made);

    std::vector<memplan_region> arenas;
    for (uint32_t i = 0; i < model.sizes.arena_count; ++i) {
      memplan_block arena = {sizeof arena};
      Call(memplan_get_arena, model.plan, 0, i, &arena);
      arenas.push_back(Take(arena.bytes, model.sizes.alignment));
    }
    const memplan_memory memory = {
        .size = sizeof memory,
        .arenas = arenas.data(),
        .arena_count = model.sizes.arena_count,
        .weights = model.weights,
        .weight_bytes = model.sizes.weight_bytes,
        .state = Take(model.sizes.state_bytes, model.sizes.alignment),
        .workspace =
            Take(memplan_workspace_bytes(made), MEMPLAN_WORKSPACE_ALIGNMENT)};
    Call(memplan_bind, made, &memory);
  }

  std::string Answer(const std::string& request) {
    std::istringstream numbers(request);
    for (uint32_t i = 0; i < input_count_; ++i) {
      memplan_tensor input = {sizeof input};
      Call(memplan_get_input, instance_.get(), 0, i, &input);
      if (input.dtype == MEMPLAN_F32) {
        Write<float>(numbers, i, input);
      } else if (input.dtype == MEMPLAN_I64) {
        Write<int64_t>(numbers, i, input);
      } else {
        throw std::runtime_error("an input is neither f32 nor i64");
      }
    }
    if (std::string more; numbers >> more)
      throw std::runtime_error("too many numbers");
    // Requests are independent, whichever worker takes them.
    Call(memplan_reset_state, instance_.get());
    Call(memplan_run, instance_.get(), 0);

    memplan_tensor output = {sizeof output};
    Call(memplan_get_output, instance_.get(), 0, 0, &output);
    if (output.dtype != MEMPLAN_F32)
      throw std::runtime_error("the output is not f32");
    std::vector<float> values(output.bytes / sizeof(float));
    Call(memplan_read_output, instance_.get(), 0, 0, values.data(),
         output.bytes);
    std::ostringstream answer;
    answer.precision(9);
    for (const float value : values) answer << ' ' << value;
    return answer.str();
  }

 private:
  memplan_region Take(size_t bytes, size_t alignment) {
    std::vector<std::byte>& block = blocks_.emplace_back(bytes + alignment);
    void* start = block.data();
    size_t room = block.size();
    return {std::align(alignment, bytes, start, room), bytes};
  }

  template <typename T>
  void Write(std::istream& numbers, uint32_t index,
             const memplan_tensor& input) {
    std::vector<T> values(input.bytes / sizeof(T));
    for (T& value : values) numbers >> value;
    if (!numbers)
      throw std::runtime_error(std::string("too few numbers for ") +
                               input.name);
    Call(memplan_write_input, instance_.get(), 0, index, values.data(),
         input.bytes);
  }

  uint32_t input_count_;
  // They outlive the instance, which lies in one of them.
  std::vector<std::vector<std::byte>> blocks_;
  std::unique_ptr<memplan_instance, decltype(&memplan_destroy)> instance_{
      nullptr, memplan_destroy};
};

void Serve(std::span<Worker> workers) {
  std::mutex reading;
  std::mutex writing;
  int64_t requests = 0;
  const auto work = [&](Worker& worker) {
    while (true) {
      std::unique_lock lock(reading);
      std::string request;
      if (!std::getline(std::cin, request)) return;
      std::string answer = std::to_string(++requests);
      lock.unlock();
      try {
        answer += worker.Answer(request);
      } catch (const std::runtime_error& error) {
        answer += std::string(" error: ") + error.what();
      }
      const std::lock_guard guard(writing);
      std::cout << answer << std::endl;
    }
  };
  std::cin.tie(nullptr);
  std::vector<std::jthread> threads;
  for (Worker& worker : workers) threads.emplace_back(work, std::ref(worker));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4 || std::atoi(argv[3]) < 1) {
    throw std::runtime_error("usage: server PLAN WEIGHTS THREADS");
  }
  const Model model(argv[1], argv[2]);
  std::vector<Worker> workers;
  for (int i = std::atoi(argv[3]); i > 0; --i) workers.emplace_back(model);
  Serve(workers);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
