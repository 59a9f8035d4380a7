#include "board.h"

#include <stdint.h>
#include <string.h>

enum { kOpen = 0x01, kPrint = 0x04, kWrite = 0x05, kRead = 0x06, kExit = 0x18 };
enum { kFinished = 0x20026, kFailed = 0x20023 };

extern char stack_top[], data_image[], data_begin[], data_end[], bss_begin[],
    bss_end[];

int main(void);

static int AskHost(int operation, uintptr_t argument) {
  register int r0 __asm__("r0") = operation;
  register uintptr_t r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

static int AskHostWith(int operation, uintptr_t a, uintptr_t b, uintptr_t c) {
  const uintptr_t block[] = {a, b, c};
  return AskHost(operation, (uintptr_t)block);
}

int OpenFile(const char* path, enum FileMode mode) {
  const int file = AskHostWith(kOpen, (uintptr_t)path, mode, strlen(path));
  if (file < 0) Halt("cannot open a file");
  return file;
}

void ReadFile(int file, void* data, size_t bytes) {
  if (AskHostWith(kRead, file, (uintptr_t)data, bytes) != 0) {
    Halt("the input is too short");
  }
}

void WriteFile(int file, const void* data, size_t bytes) {
  if (AskHostWith(kWrite, file, (uintptr_t)data, bytes) != 0) {
    Halt("cannot write the output");
  }
}

_Noreturn void Halt(const char* why) {
  AskHost(kPrint, (uintptr_t)why);
  AskHost(kPrint, (uintptr_t)"\n");
  for (;;) AskHost(kExit, kFailed);
}

void Reset(void) {
  /* CPACR: the floating-point unit is off until this. */
  *(volatile uint32_t*)0xE000ED88 |= 0xFU << 20;
  __asm__ volatile("dsb\nisb" ::: "memory");
  memcpy(data_begin, data_image, data_end - data_begin);
  memset(bss_begin, 0, bss_end - bss_begin);
  AskHost(kExit, main() == 0 ? kFinished : kFailed);
}

static void Fault(void) { Halt("the processor faulted"); }

__attribute__((section(".vectors"), used)) static const struct {
  char* stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {Reset, Fault, Fault}};
