/* Runs under qemu. `guest BASE BYTES` reads an image of memory from stdin to address BASE, calls the routine whose
 * address and arguments are the image's first words, and writes the image to stdout.
 * With no arguments, it prints the auxiliary vector. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>

typedef void Routine(long, long, long, long, long, long, long, long, long, long, long, long);

int main(int count, char **arguments) {
    if (count == 1) {
        for (unsigned long entry = 0; entry < 64; entry++) printf("%lu\n", getauxval(entry));
        return 0;
    }
    void *base = (void *)atol(arguments[1]);
    size_t bytes = atol(arguments[2]);
    long *w = mmap(base, bytes, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (w != base || fread(w, 1, bytes, stdin) != bytes) {
        fputs("the image could not be loaded\n", stderr);
        return 1;
    }
    ((Routine *)w[0])(w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12]);
    return fwrite(w, 1, bytes, stdout) != bytes;
}
