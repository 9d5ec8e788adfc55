// What translated kernels and the device share. This is C.
#pragma once
#include <stdint.h>

enum { SHARED_WINDOW = 1 << 18 };  // a block's shared memory lies within this many bytes
typedef enum { READ, WRITE, ATOMIC } Access;
typedef enum { TRAPPED, ASSERTED } Stop;
typedef struct Thread Thread;

// What a kernel asks of the device.
typedef struct {
    void (*access)(Thread*, uint64_t address, int bytes, Access);
    int (*barrier)(Thread*, int vote);                                  // returns how many voted
    const uint64_t* (*share)(Thread*, uint32_t lanes, uint64_t value);  // returns each lane's
    void (*stop)(Thread*, Stop);
    uint64_t (*time)(void);  // in nanoseconds
} Services;

struct Thread {
    uint32_t tid[3], ntid[3], ctaid[3], nctaid[3];  // PTX's special registers
    uint32_t linear, dynamic_bytes;                 // its index in its block, and shared memory
    char *shared, *stack_low, *stack_high;
    const Services* services;
};

// A module exports an array of these, as `symbols`, which ends with one that has no name.
typedef struct {
    const char* name;
    void (*run)(Thread*, char* const* parameters);  // null for a variable
    void* address;                                  // of a variable
    int bytes;                                      // of a variable, or a kernel's shared memory
    int cooperates, keeps_time;                     // whether it has barriers, and reads the clock
    int count;                                      // of parameters
    const int* sizes;
} Symbol;
