#include "cli/page_file.h"

#include "llvm/Support/Path.h"
#include "runtime/session/names.h"

namespace memplan {

llvm::Error StagePage(const Flags& flags, const Plan& plan, PageOptions options,
                      OutputFiles& files, Report& report) {
  if (!flags.html) return llvm::Error::success();
  // Pages get passed around, and the folder is nobody else's business.
  options.title = llvm::sys::path::filename(flags.files[0]).str();
  report.json["html"] = Printable(*flags.html);
  report.text += Printable(*flags.html) + ": open it in a browser\n";
  return files.Write(*flags.html, [&](llvm::raw_ostream& out) {
    return WritePage(plan, options, out);
  });
}

}  // namespace memplan
