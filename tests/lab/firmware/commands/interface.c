/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The command queue, and the choice of a handler for each command. */
#include "cx5.h"

enum { SLACK = 8192, MAX_MESSAGE = 16 << 20, INLINE = 16, BLOCK = 512, BLOCK_NEXT = 560 };
enum { IN_SIZE = 4, IN_BLOCKS = 8, IN = 16, OUT = 32, OUT_BLOCKS = 48, OUT_SIZE = 56, OWNER = 63, SLOT = 64 };

static const Handler *const sets[] = {
    cx5_table_commands, cx5_vport_commands, cx5_register_commands, cx5_queue_commands, cx5_cap_commands,
    cx5_lag_commands, cx5_rate_commands, cx5_function_commands, cx5_embedded_commands,
};

#define EACH_HANDLER(handler) \
    for (size_t set = 0; set < ARRAY_SIZE(sets); set++) \
        for (const Handler *handler = sets[set]; handler->run; handler++)

bool cx5_is_command(const char *name)
{
    EACH_HANDLER(handler) {
        if (!strcmp(handler->name, name)) {
            return true;
        }
    }
    return false;
}

static Status dispatch(Command *c, uint16_t opcode)
{
    EACH_HANDLER(handler) {
        if (handler->opcode == opcode) {
            return cx5_told_to_fail(c->function->port, handler->name) ? INTERNAL_ERROR : handler->run(c);
        }
    }
    return BAD_OP;
}

/* A message's first 16 bytes are in its slot, and the rest in a chain of blocks. */
static void transfer(Function *f, uint64_t block, uint8_t *message, size_t size, DMADirection direction)
{
    for (size_t at = INLINE; at < size && block; at += BLOCK) {
        pci_dma_rw(&f->pci, block, message + at, MIN(BLOCK, size - at), direction, MEMTXATTRS_UNSPECIFIED);
        ldq_be_pci_dma(&f->pci, block + BLOCK_NEXT, &block, MEMTXATTRS_UNSPECIFIED);
    }
}

static void run_command(Function *f, uint64_t address)
{
    uint8_t slot[SLOT];

    pci_dma_read(&f->pci, address, slot, SLOT);
    size_t in_size = MIN((uint32_t)ldl_be_p(slot + IN_SIZE), MAX_MESSAGE);
    size_t out_size = MIN((uint32_t)ldl_be_p(slot + OUT_SIZE), MAX_MESSAGE);
    g_autofree uint8_t *in = g_malloc0(in_size + SLACK), *out = g_malloc0(out_size + SLACK);
    Command c = { f, in, out, in_size, out_size };

    memcpy(in, slot + IN, INLINE);
    transfer(f, ldq_be_p(slot + IN_BLOCKS), in, in_size, DMA_DIRECTION_TO_DEVICE);
    uint16_t opcode = lduw_be_p(in);
    Status status = dispatch(&c, opcode);
    if (status || f->port->controls.trace) {
        info_report("cx5: port %u vport %u: command %#x (%08x %08x %08x): status %#x", f->port->index,
                    f->vport->number, opcode, ldl_be_p(in + 4), ldl_be_p(in + 8), ldl_be_p(in + 12), status);
    }
    out[0] = status;
    transfer(f, ldq_be_p(slot + OUT_BLOCKS), out, out_size, DMA_DIRECTION_FROM_DEVICE);
    pci_dma_write(&f->pci, address + OUT, out, INLINE);
    smp_wmb();
    stb_pci_dma(&f->pci, address + OWNER, 0, MEMTXATTRS_UNSPECIFIED);
}

void cx5_run_commands(Function *f, uint32_t slots)
{
    /* The driver polls for the command that creates the queue of these events, and must not hear of it twice. */
    bool by_event = cx5_subscriber(f, EVENT_COMMAND);

    for (unsigned slot = 0; slot < 32; slot++) {
        if (slots & 1u << slot) {
            run_command(f, (f->command_queue & ~0xfffull) + slot * SLOT);
        }
    }
    if (by_event) {
        cx5_event(f, EVENT_COMMAND, 0, 0, slots);
    }
}
