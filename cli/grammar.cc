
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <functional>
#include <new>
#include <sstream>
#include <utility>

#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/usage.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/models/recipe.h"
#include "runtime/loader/loader.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using Command = std::function<llvm::Error(const Flags&, Report&)>;

class Grammar {
 public:
  explicit Grammar(const Caller& caller) : flags_{.caller = caller} {
    app_.set_version_flag("--version", [] {
      return Format("memplan {0}\nbackends: {1}\ntransports: {2}",
                    MEMPLAN_VERSION, LoadableBackends(), LoadableTransports());
    });
    app_.require_subcommand(0, 1);
    app_.footer(
        "Start here:\n"
        "  memplan inspect model.pt2\n"
        "      How much memory it needs, and which source lines make the "
        "peak.\n"
        "  memplan check model.pt2 --baseline memory.json --update\n"
        "      Record that; without --update, fail when it has grown.\n"
        "  memplan COMMAND --help\n"
        "      A command's flags, and an example.\n\n"
        "Exit status: 0 yes; 1 no (does not fit, invalid plan); 2 bad input "
        "or\n"
        "usage; 3 the environment failed.");
    AddPlan();
    AddInspect();
    AddVerify();
    AddApply();
    AddCheck();
    AddFit();
    if (!caller.may_run_plans) return;
    AddRun();
    AddProfile();
    AddGenerate();
    AddTrain();
  }

  // Returns early with help or the version in the report.
  llvm::Error Execute(std::span<const std::string> arguments, Report& report) {
    try {
      app_.parse(
          std::vector<std::string>(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::Success& request) {
      std::ostringstream text;
      app_.exit(request, text);
      report.text = text.str();
      report.json["help"] = report.text;
      return llvm::Error::success();
    } catch (const CLI::ParseError& error) {
      return Explain(error);
    }
    if (command_ == nullptr) {
      return BadInput("name a command: {0}; see `memplan --help`",
                      ListCommands(Words()));
    }
    for (const std::string& note : notes_) {
      *flags_.caller.remarks << "memplan: note: " << Printable(note) << '\n';
    }
    for (const auto& [flag, text] : planning_) {
      MEMPLAN_RETURN_IF_ERROR(ParseFlag(flag, text, flags_.planning));
    }
    return command_(flags_, report);
  }

 private:
  std::vector<CommandWords> Words() const {
    std::vector<CommandWords> commands;
    for (const CLI::App* sub : app_.get_subcommands({})) {
      CommandWords& words = commands.emplace_back();
      words.name = sub->get_name();
      for (const CLI::Option* option : sub->get_options()) {
        for (const std::string& name : option->get_lnames()) {
          words.flags.push_back("--" + name);
        }
      }
    }
    return commands;
  }

  // An unknown word comes first: what CLI11 complains of may follow from it.
  llvm::Error Explain(const CLI::ParseError& error) const {
    std::vector<std::string> unknown = app_.remaining();
    std::erase(unknown, "--");
    if (!unknown.empty()) {
      return BadInput("{0} (see `memplan --help`)",
                      ExplainUnknownCommand(Words(), unknown[0]));
    }
    if (app_.get_subcommands().empty()) {
      return BadInput("{0} (see `memplan --help`)", error.what());
    }
    const CLI::App& sub = *app_.get_subcommands()[0];
    unknown = sub.remaining();
    std::erase(unknown, "--");
    return BadInput("{0} (see `memplan {1} --help`)",
                    unknown.empty() ? error.what()
                                    : ExplainUnknownArgument(
                                          Words(), sub.get_name(), unknown[0]),
                    sub.get_name());
  }

  CLI::App& Add(const char* name, const char* about, const Command& command,
                const std::string& example) {
    CLI::App& sub = *app_.add_subcommand(name, about);
    sub.footer("Example:\n  memplan " + example);
    sub.add_flag("--json")->description(
        "Print one JSON object and nothing else");
    sub.callback([this, command] { command_ = command; });
    return sub;
  }

  // For a command that runs a plan, with the flags that load one.
  CLI::App& Add(const char* name, const char* about, ExecutionCommand command,
                const std::string& example) {
    const auto execute = [command](const Flags& flags, Report& report) {
      return WithExecution(flags, report, command);
    };
    CLI::App& sub = Add(name, about, execute, example);
    AddOneFile(sub, "As `plan -o` wrote it");
    AddText(sub, "--weights", "FILE", flags_.weights,
            "As `plan --weights-out` wrote it");
    AddText(sub, "--device", "cpu|cuda", flags_.device, "Default cpu")
        ->transform(
            CLI::IsMember({"cpu", "cuda"}, CLI::ignore_case).description(""));
    sub.add_flag("--tf32", flags_.tf32, "On CUDA, let f32 products use TF32");
    AddText(sub, "--timeout", "SECONDS", flags_.timeout,
            "How long a rank waits for another; default 300");
    return sub;
  }

  // `value` is a string or an optional one.
  static CLI::Option* AddText(CLI::App& sub, const char* name, const char* kind,
                              auto& value, const char* about) {
    const auto set = [&value](const std::string& text) { value = text; };
    return sub.add_option_function<std::string>(name, set, about)
        ->type_name(kind);
  }

  // Each use of the flag may hold one wildcard's worth of paths.
  CLI::Option* AddPaths(CLI::App& sub, const char* name, const char* kind,
                        std::vector<std::string>& paths, const char* about) {
    const auto append = [this, &paths](const std::vector<std::string>& typed) {
      const std::vector<std::string> ordered = UndoWildcardOrder(typed);
      if (ordered != typed) {
        notes_.push_back("taking these in the order of their numbers: " +
                         llvm::join(ordered, " "));
      }
      paths.insert(paths.end(), ordered.begin(), ordered.end());
    };
    return sub
        .add_option_function<std::vector<std::string>>(name, append, about)
        ->type_name(kind)
        ->trigger_on_parse(name[0] == '-');
  }

  // The rows of the table of options that the command takes.
  void AddPlanning(CLI::App& sub) {
    for (const Option& row : OptionTable()) {
      if (row.help == nullptr ||
          (sub.get_name() == "verify" && !row.Has(Option::kInVerify)) ||
          (sub.get_name() == "apply" && row.Has(Option::kNotInApply))) {
        continue;
      }
      const std::string name = Format("--{0}", row.flag);
      const auto add = [this, &row](const std::string& text) {
        planning_.emplace_back(row.flag, text);
      };
      CLI::Option* option = nullptr;
      if (row.syntax.hint.empty()) {
        option = sub.add_flag_callback(name, [add] { add("true"); }, row.help);
      } else if (row.syntax.hint.ends_with(",...")) {
        // A list may also come item by item, as Python gives it.
        option = sub.add_option_function<std::vector<std::string>>(
            name, [add](const auto& items) { add(llvm::join(items, ",")); },
            row.help);
        option->allow_extra_args(false);
      } else if (row.syntax.form == OptionSyntax::kValue) {
        option = sub.add_option_function<std::string>(name, add, row.help);
      } else {
        option = sub.add_option_function<std::vector<std::string>>(
            name, [add](const auto& texts) { llvm::for_each(texts, add); },
            row.help);
        option->allow_extra_args(false);
      }
      option->type_name(row.syntax.hint);
      if (row.is_setting()) {
        option->group("For a Hugging Face folder or config.json");
      }
    }
  }

  void AddPage(CLI::App& sub) {
    AddText(sub, "--html", "FILE", flags_.html,
            "Write a page to explore in a browser, offline");
  }

  void AddPlan() {
    CLI::App& sub =
        Add("plan", "Lay out a model's memory", PlanCommand,
            "plan model.pt2 -o model.mplan --weights-out model.mweights");
    AddPaths(sub, "INPUT", "", flags_.files,
             "A .pt2 (one a rank), .onnx, .tflite, .pte, CSV, or "
             "Hugging Face folder or config.json")
        ->required();
    AddText(sub, "-o,--output", "PLAN", flags_.output, "Write the plan");
    AddText(sub, "--weights-out", "FILE", flags_.weights_out,
            "Write the weights, as safetensors");
    AddText(sub, "--buffers", "CSV", flags_.buffers,
            "Write the buffers with their offsets");
    AddText(sub, "--header", "FILE", flags_.header,
            "Write offsets and sizes as a C header");
    AddText(sub, "--firmware", "FILE.c", flags_.firmware,
            "Write the model as C for firmware, with FILE.h");
    AddPlanning(sub);
  }

  void AddInspect() {
    CLI::App& sub =
        Add("inspect", "Explain the peak", InspectCommand, "inspect model.pt2");
    AddPaths(sub, "INPUT", "", flags_.files, "A plan, or what `plan` takes")
        ->required();
    AddText(sub, "--rank", "N", flags_.rank,
            "Explain this rank; default the one that needs most");
    AddPlanning(sub);
    AddPage(sub);
  }

  void AddVerify() {
    CLI::App& sub = Add("verify", "Check a placement, ours or anyone's",
                        VerifyCommand, "verify model.mplan --model model.pt2");
    AddOneFile(sub, "A plan, a list with offsets, a .tflite or a .pte");
    AddPaths(sub, "--model", "INPUT", flags_.models,
             "Check that it was made from this");
    AddPlanning(sub);
  }

  void AddApply() {
    CLI::App& sub =
        Add("apply", "Write a tighter plan into a .tflite or .pte file",
            ApplyCommand, "apply model.tflite -o planned.tflite");
    AddOneFile(sub, "For TFLite Micro or ExecuTorch", "MODEL");
    AddText(sub, "-o,--output", "MODEL", flags_.output,
            "Write it here; may be the input")
        ->required();
    AddPlanning(sub);
  }

  void AddCheck() {
    CLI::App& sub = Add(
        "check", "Fail if a model needs more memory than before", CheckCommand,
        "check model.pt2 --baseline memory.json --update\n"
        "  memplan check model.pt2 --baseline memory.json --tolerance 1%");
    AddPaths(sub, "INPUT", "", flags_.files, "What `plan` takes")->required();
    AddText(sub, "--baseline", "FILE", flags_.baseline,
            "A plan, or a .json file; its options are used");
    AddText(sub, "--tolerance", "N%|SIZE", flags_.tolerance,
            "By how much each figure may grow; default 0");
    sub.add_flag("--update", flags_.update, "Write the baseline");
    const auto not_over_json = [&sub](const std::string& path) -> std::string {
      return path == "/dev/stdout" && sub.count("--json") > 0
                 ? "--json has standard output to itself, so name a file"
                 : "";
    };
    AddText(sub, "--markdown", "FILE", flags_.markdown,
            "Write a report for a pull request")
        ->check(not_over_json);
    AddText(sub, "--junit", "FILE", flags_.junit, "Write JUnit XML")
        ->check(not_over_json);
    AddPlanning(sub);
    // Declared, so that the refusal can give its reason.
    sub.get_option("--time-limit")->group("");
  }

  void AddFit() {
    CLI::App& sub =
        Add("fit", "Find the largest size that fits a capacity", FitCommand,
            "fit model.pt2 --vary seq --dim input_ids.0=4 --capacity 24GiB");
    AddPaths(sub, "INPUT", "", flags_.files,
             "A config, or a dynamic .pt2 (one a rank) or .onnx")
        ->required();
    AddText(sub, "--vary", "DIM", flags_.vary,
            "batch, seq, lanes, microbatches, or as in --dim")
        ->required();
    AddPlanning(sub);
    sub.get_option("--capacity")->required();
  }

  void AddRun() {
    CLI::App& sub =
        Add("run", "Execute a plan inside its arena", RunCommand,
            "run model.mplan --weights model.mweights --input x.npy \\\n"
            "    --output-dir out");
    AddExecution(sub)->required();
    AddText(sub, "--repeat", "N", flags_.repeat,
            "Then time N more calls, and give their median");
  }

  void AddProfile() {
    CLI::App& sub =
        Add("profile", "Run a plan and measure the memory that it uses",
            ProfileCommand,
            "profile model.mplan --weights model.mweights --input x.npy \\\n"
            "    --trace trace.json");
    AddExecution(sub);
    AddText(sub, "--trace", "FILE", flags_.trace,
            "Write the steps and live bytes for Perfetto");
    AddText(sub, "--rank", "N", flags_.rank,
            "Show this rank; default the one that needs most");
    AddPage(sub);
  }

  void AddGenerate() {
    CLI::App& sub =
        Add("generate", "Decode token ids greedily through a decode plan",
            GenerateCommand,
            "generate model.mplan --weights model.mweights \\\n"
            "    --prompt 1,2,3 --max-new-tokens 32");
    // CLI11 would split a value in brackets into several.
    sub.add_option_function<std::string>(
           "--prompt",
           [this](const std::string& ids) { flags_.prompts.push_back(ids); },
           "Token ids, such as 1,2,3; repeat it")
        ->type_name("IDS")
        ->trigger_on_parse();
    AddText(sub, "--prompts", "FILE", flags_.prompts_file,
            "A prompt a line, or a JSON list of lists");
    AddText(sub, "--max-new-tokens", "N", flags_.max_new_tokens,
            "The most to generate for each prompt")
        ->required();
    sub.add_option("--stop", flags_.stop_tokens,
                   "End a request after any of these tokens")
        ->type_name("ID");
  }

  void AddTrain() {
    CLI::App& sub =
        Add("train", "Run training steps through a train plan", TrainCommand,
            "train step.mplan --weights step.mweights --input ids.npy \\\n"
            "    --lr 1e-4 --output-dir trained");
    AddText(sub, "--input", "IDS.npy", flags_.token_ids,
            "Token ids: [steps, rows, seq] or [rows, seq]")
        ->required();
    AddText(sub, "--targets", "T.npy", flags_.targets,
            "As the ids; -100 is ignored; default the next id");
    AddText(sub, "--steps", "N", flags_.steps,
            "Default one a batch; a single batch is repeated");
    AddText(sub, "--lr", "X", flags_.lr, "AdamW's learning rate; default 1e-3");
    AddText(sub, "--betas", "A,B", flags_.betas, "Default 0.9,0.999");
    AddText(sub, "--eps", "X", flags_.eps, "Default 1e-8");
    AddText(sub, "--weight-decay", "X", flags_.weight_decay,
            "Of every parameter; default 0.01");
    sub.add_flag("--poison", flags_.poison,
                 "Overwrite each buffer once it is dead");
    AddText(sub, "--output-dir", "DIR", flags_.output_dir,
            "Save the parameters and AdamW's state here");
    AddText(sub, "--resume", "DIR", flags_.resume,
            "Go on from what --output-dir saved");
  }

  void AddOneFile(CLI::App& sub, const char* about, const char* name = "PLAN") {
    sub.add_option_function<std::string>(
           name, [this](const std::string& path) { flags_.files = {path}; },
           about)
        ->type_name("")
        ->required();
  }

  // Returns --output-dir.
  CLI::Option* AddExecution(CLI::App& sub) {
    AddPaths(sub, "--input", "[[RANK:]NAME=]X.npy", flags_.inputs,
             "One for each input, in order or by name");
    AddText(sub, "--entry", "NAME", flags_.entry,
            "The entry point to call, such as prefill or decode");
    AddText(sub, "--lane", "N", flags_.lane, "The KV cache to use; default 0");
    return AddText(sub, "--output-dir", "DIR", flags_.output_dir,
                   "Write output_0.npy, ... here");
  }

  CLI::App app_{"Plans, runs and measures the memory of ML models.", "memplan"};
  Flags flags_;
  // Each use of a planning flag, with its text.
  std::vector<std::pair<const char*, std::string>> planning_;
  Command command_ = nullptr;
  std::vector<std::string> notes_;
};

}  // namespace

llvm::Error ParseAndExecute(std::span<const std::string> arguments,
                            const Caller& caller, Report& report) {
  try {
    return Grammar(caller).Execute(arguments, report);
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory");
  }
}

}  // namespace memplan
