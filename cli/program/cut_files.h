#pragma once

namespace memplan {

// Reading a mapped file beyond where another program has cut it raises SIGBUS.
// From now on that ends the process with status 3 and the file's name, also as
// a report if `json`.
void ExitWhenAFileIsCut(bool json);

}  // namespace memplan
