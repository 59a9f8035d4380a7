/* The files and the console of the debugger's host, by semihosting. They stand
 * in for a real device's sensors. */
#ifndef BOARD_H
#define BOARD_H

#include <stddef.h>

enum FileMode { kReadBytes = 1, kWriteBytes = 5 };

/* These three halt if they fail. */
int OpenFile(const char* path, enum FileMode mode);
void ReadFile(int file, void* data, size_t bytes);
void WriteFile(int file, const void* data, size_t bytes);

_Noreturn void Halt(const char* why);

#endif /* BOARD_H */
