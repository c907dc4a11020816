/*
 * The loops that run once for every flow. Each has a twin in Python, and native.py loads them where they were built.
 * They need neither Python's headers nor the C library.
 *
 * First, for native_rows.py: one datagram of a terse filter dump into columns. It gives what batches.py gives.
 */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HEADER = 16, TCMSG = 20, HANDLE_AT = 8, INFO_AT = 16, NEW_FILTER = 44, TYPE_MASK = 0x3fff, UFID_SIZE = 16 };
enum { TCA_KIND = 1, TCA_OPTIONS = 2, TCA_CHAIN = 11, FLOWER_ACT = 3, FLOWER_FLAGS = 22, SKIP_HW = 1, IN_HW = 4 };
enum { ACT_KIND = 1, ACT_STATS = 4, ACT_COOKIE = 6, BASIC = 1, BASIC_HW = 7, PKT64 = 8 };
/* Those of `Columns`, in order. Each kind of filter has its own set, and each column room for `capacity` rows. */
enum { COOKIE_HEAD, COOKIE_TAIL, HANDLE, INFO, CHAIN, SOFTWARE, HARDWARE, SIZE, COLUMNS };

/* Bytes of a message. `at` is null for an attribute that is absent. */
struct span {
	const uint8_t *at;
	size_t size;
};

struct walk {
	struct span rest, value;
	unsigned type;
	bool *damaged;
};

struct filter {
	const uint8_t *cookie;
	uint32_t chain, flags;
	uint64_t software, hardware, size;
};

#define READ(type, at) ({ type value_; __builtin_memcpy(&value_, (at), sizeof(type)); value_; })
#define FIELD(type, span, offset, damaged) \
	((span).size >= (offset) + sizeof(type) ? READ(type, (span).at + (offset)) : (*(damaged) = true, (type)0))
#define EACH(name, span, flag) for (struct walk name = {.rest = (span), .damaged = (flag)}; next(&name);)
/* Both kinds that matter have six letters. */
#define IS_KIND(span, name) ((span).size == 7 && READ(uint32_t, (span).at) == READ(uint32_t, name) && \
			     READ(uint32_t, (span).at + 3) == READ(uint32_t, &(name)[3]))

static inline bool next(struct walk *walk)
{
	if (walk->rest.size < 4)
		return false;
	size_t length = READ(uint16_t, walk->rest.at), step = (length + 3) & ~(size_t)3;

	if (length < 4 || length > walk->rest.size) {
		*walk->damaged = true;
		return false;
	}
	walk->type = READ(uint16_t, walk->rest.at + 2) & TYPE_MASK;
	walk->value = (struct span){walk->rest.at + 4, length - 4};
	step = step < walk->rest.size ? step : walk->rest.size;
	walk->rest = (struct span){walk->rest.at + step, walk->rest.size - step};
	return true;
}

static inline uint64_t larger(uint64_t one, uint64_t other)
{
	return one > other ? one : other;
}

static inline void read_statistics(struct filter *filter, struct span statistics, bool *damaged)
{
	uint64_t size = 0, packets = 0, hardware = 0, *widened = NULL;

	EACH(each, statistics, damaged) {
		if (each.type == BASIC || each.type == BASIC_HW) {
			widened = each.type == BASIC ? &packets : &hardware;
			*widened = FIELD(uint32_t, each.value, 8, damaged);
			if (each.type == BASIC)
				size = FIELD(uint64_t, each.value, 0, damaged);
		} else if (each.type == PKT64 && widened) {
			*widened = FIELD(uint64_t, each.value, 0, damaged);
		}
	}
	uint64_t software = packets - hardware;

	if (packets < hardware)
		software = size >> 32 && (int32_t)software >= 0 ? (uint32_t)software : 0;
	filter->software = larger(filter->software, software);
	filter->hardware = larger(filter->hardware, hardware);
	filter->size = larger(filter->size, size);
}

static inline void read_action(struct filter *filter, struct span action, bool *damaged)
{
	struct span kind = {0}, cookie = {0}, statistics = {0};

	EACH(each, action, damaged) {
		if (each.type == ACT_KIND)
			kind = each.value;
		else if (each.type == ACT_COOKIE)
			cookie = each.value;
		else if (each.type == ACT_STATS)
			statistics = each.value;
	}
	if (cookie.size == UFID_SIZE && !filter->cookie)
		filter->cookie = cookie.at;
	if (cookie.size == UFID_SIZE || !IS_KIND(kind, "police"))
		read_statistics(filter, statistics, damaged);
}

static inline struct filter read_filter(struct span attributes, bool *damaged)
{
	struct span kind = {0}, options = {0}, chain = {0}, flags = {0}, actions = {0};
	struct filter filter = {0};

	EACH(each, attributes, damaged) {
		if (each.type == TCA_KIND)
			kind = each.value;
		else if (each.type == TCA_OPTIONS)
			options = each.value;
		else if (each.type == TCA_CHAIN)
			chain = each.value;
	}
	if (!IS_KIND(kind, "flower") || !options.at)
		return filter;
	EACH(each, options, damaged) {
		if (each.type == FLOWER_FLAGS)
			flags = each.value;
		else if (each.type == FLOWER_ACT)
			actions = each.value;
	}
	filter.chain = chain.at ? FIELD(uint32_t, chain, 0, damaged) : 0;
	filter.flags = flags.at ? FIELD(uint32_t, flags, 0, damaged) : 0;
	EACH(each, actions, damaged)
		read_action(&filter, each.value, damaged);
	return filter;
}

/*
 * Adds a row for each filter that has a handle and a UFID, to the kind 2 * in_hw + skip_hw. Returns where the
 * last message starts, or -1 if the datagram is damaged or a column is full.
 */
int64_t inhw_decode(const uint8_t *datagram, size_t size, uint64_t *columns, size_t capacity, uint64_t rows[4])
{
	bool damaged = size < HEADER;
	size_t start = 0, length;

	for (size_t end = 0; end < size && !damaged; end += length) {
		start = end;
		length = size - start < HEADER ? 0 : READ(uint32_t, datagram + start);
		if (length < HEADER || length % 4 || length > size - start)
			return -1;
		if (READ(uint16_t, datagram + start + 4) != NEW_FILTER)
			continue;
		if (length < HEADER + TCMSG)
			return -1;
		const uint8_t *body = datagram + start + HEADER;
		struct filter filter = read_filter((struct span){body + TCMSG, length - HEADER - TCMSG}, &damaged);
		size_t kind = 2 * !!(filter.flags & IN_HW) + !!(filter.flags & SKIP_HW), row = rows[kind];
		uint64_t *first = columns + kind * COLUMNS * capacity;

		if (!filter.cookie || !READ(uint32_t, body + HANDLE_AT))
			continue;
		if (row >= capacity)
			return -1;
#define PUT(column, type, value) (((type *)(first + (column) * capacity))[row] = (value))
		PUT(COOKIE_HEAD, uint64_t, READ(uint64_t, filter.cookie));
		PUT(COOKIE_TAIL, uint64_t, READ(uint64_t, filter.cookie + 8));
		PUT(HANDLE, uint32_t, READ(uint32_t, body + HANDLE_AT));
		PUT(INFO, uint32_t, READ(uint32_t, body + INFO_AT));
		PUT(CHAIN, uint32_t, filter.chain);
		PUT(SOFTWARE, uint64_t, filter.software);
		PUT(HARDWARE, uint64_t, filter.hardware);
		PUT(SIZE, uint64_t, filter.size);
		rows[kind]++;
	}
	return damaged ? -1 : (int64_t)start;
}

/* For sieve.py. Messages are of one kind when they agree in the bytes that a stencil keeps. */

enum { LENGTHS = 1024, STENCILS_PER_LENGTH = 16, EXAMPLES = 1 << 15 };

/* The offsets are in a message's body. One of 0 stands for a value that the message lacks. */
struct stencil {
	uint32_t length, cookie, handle, counters;
	uint8_t keep[];
};

/* Python owns what these point to, and fills at most half of the examples. */
struct sieve {
	const struct stencil *stencils[LENGTHS][STENCILS_PER_LENGTH];
	struct example {
		const struct stencil *stencil;
		const uint8_t *body;
		uint32_t kind;
	} examples[EXAMPLES];
};

struct sifted {
	uint64_t cookie_head, cookie_tail, packets, size;
	uint32_t handle, kind;
};

static inline uint64_t mixed(uint64_t hash, uint64_t word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
	return hash ^ hash >> 32;
}

static inline bool agree(const struct stencil *stencil, const uint8_t *one, const uint8_t *other)
{
	size_t last = stencil->length - 8;
	uint64_t difference = 0;

#define DIFFERENCE(at) ((READ(uint64_t, one + (at)) ^ READ(uint64_t, other + (at))) & READ(uint64_t, stencil->keep + (at)))
	for (size_t at = 0; at < last; at += 8)
		difference |= DIFFERENCE(at);
	return !(difference | DIFFERENCE(last));
}

/* The example that agrees with the message, or else the free place for one. */
static struct example *example_of(struct sieve *sieve, const struct stencil *stencil, const uint8_t *body)
{
	size_t last = stencil->length - 8;
	uint64_t hash = READ(uint64_t, body + last) & READ(uint64_t, stencil->keep + last);

	for (size_t at = 0; at < last; at += 8)
		hash = mixed(hash, READ(uint64_t, body + at) & READ(uint64_t, stencil->keep + at));
	for (hash = mixed(hash, 1);; hash++) {
		struct example *example = &sieve->examples[hash % EXAMPLES];

		if (!example->stencil || (example->stencil == stencil && agree(stencil, body, example->body)))
			return example;
	}
}

size_t inhw_sieve_size(void)
{
	return sizeof(struct sieve);
}

void inhw_teach(struct sieve *sieve, const struct stencil *stencil, const uint8_t *body, uint32_t kind)
{
	const struct stencil **known = sieve->stencils[stencil->length / 4 % LENGTHS], *moved = stencil;

	/* It goes to the front. Those before its old place move back, and without one the last drops out. */
	for (size_t at = 0; at < STENCILS_PER_LENGTH && moved && (!at || moved != stencil); at++) {
		const struct stencil *displaced = known[at];

		known[at] = moved;
		moved = displaced;
	}
	*example_of(sieve, stencil, body) = (struct example){stencil, body, kind};
}

static const struct example *recognised(struct sieve *sieve, const uint8_t *body, size_t length)
{
	const struct stencil **known = sieve->stencils[length / 4 % LENGTHS];

	for (size_t at = 0; at < STENCILS_PER_LENGTH && known[at]; at++) {
		const struct example *example = known[at]->length == length ? example_of(sieve, known[at], body) : NULL;

		if (example && example->stencil)
			return example;
	}
	return NULL;
}

/*
 * Writes a row for each message from `start` on. It stops before the last message, and before one that is not
 * recognised or breaks the framing. Returns where it stopped, and counts the rows in `count`.
 */
size_t inhw_sift(struct sieve *sieve, const uint8_t *datagram, size_t size, size_t start, struct sifted *rows,
		 size_t capacity, uint64_t *count)
{
	for (*count = 0; *count < capacity && size - start >= HEADER; ++*count) {
		size_t length = READ(uint32_t, datagram + start);
		const uint8_t *body = datagram + start + HEADER;
		bool whole = length >= HEADER && length < size - start;
		const struct example *example = whole ? recognised(sieve, body, length - HEADER) : NULL;

		if (!example)
			break;
		const struct stencil *stencil = example->stencil;

		rows[*count] = (struct sifted){
			READ(uint64_t, body + stencil->cookie),
			READ(uint64_t, body + stencil->cookie + 8),
			stencil->counters ? READ(uint64_t, body + stencil->counters) : 0,
			stencil->counters ? READ(uint64_t, body + stencil->counters + 8) : 0,
			stencil->handle ? READ(uint32_t, body + stencil->handle) : 0,
			example->kind,
		};
		start += length;
	}
	return start;
}

/* For index.py. A place holds a row's number from 1, and fewer than half of the places are taken. */

struct keys {
	const uint64_t *first, *second;
	const uint32_t *third;
	size_t count;
};

static inline uint32_t *place_of(uint32_t *places, size_t room, const struct keys *own, const struct keys *keys, size_t row)
{
	uint64_t first = keys->first[row], second = keys->second[row];
	uint32_t third = keys->third[row];

	for (uint64_t hash = mixed(mixed(mixed(0, first), second), third);; hash++) {
		uint32_t *place = &places[hash & (room - 1)], at = *place - 1;

		if (!*place || (own->first[at] == first && own->second[at] == second && own->third[at] == third))
			return place;
	}
}

/* Returns how many of the keys are distinct. */
size_t inhw_index(uint32_t *places, size_t room, const struct keys *own)
{
	size_t distinct = 0;

	for (size_t row = 0; row < own->count; row++) {
		uint32_t *place = place_of(places, room, own, own, row);

		distinct += !*place;
		*place = row + 1;
	}
	return distinct;
}

void inhw_find(uint32_t *places, size_t room, const struct keys *own, const struct keys *wanted, uint32_t *found)
{
	for (size_t row = 0; row < wanted->count; row++)
		found[row] = *place_of(places, room, own, wanted, row);
}

/* Of a column whose items have 4 or 8 bytes. Returns whether it had all the rows. */
bool inhw_gather(const void *column, size_t length, size_t width, const uint32_t *rows, size_t count, void *taken)
{
	for (size_t at = 0; at < count; at++) {
		if (rows[at] >= length)
			return false;
		if (width == 4)
			((uint32_t *)taken)[at] = ((const uint32_t *)column)[rows[at]];
		else
			((uint64_t *)taken)[at] = ((const uint64_t *)column)[rows[at]];
	}
	return true;
}
