// Mixed traffic between all members of a job on two lossy hosts, while half of them keep dying and being
// replaced. Each rank only launches its host's members. The job runs in waves, RSFAB_TEST_SECONDS in all,
// and the survivors measure themselves in the calm after each.
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "../harness/scenario.h"

enum { HOSTS = 2, SURVIVORS = 4, SEATS = 8, LOSS = 1 };
enum { USUAL_SECONDS = 4, WAVE_SECONDS = 150, LONGEST_LIFE_MS = 4096, STALL_SECONDS = 60 };
// Traffic comes in bursts, so that peers also fall idle and wake.
enum { PERIOD_MS = 500, BURST_MS = 150, NAP_MS = 50 };
enum { MESSAGES = 8, REGION_SIZE = 2 * MIB };

// What the members share. A seat's lives are numbered from 1.
static struct {
    struct seat {
        atomic_uint life, doomed_life, waves_sat_out;
        // By the parity of the life, so that a name is not rewritten while it is current.
        char names[2][NAME_SIZE];
        atomic_uint met[SEATS], rounds[SEATS];
    } seats[SEATS];
    atomic_uint wave, calming, measured;
    _Atomic double wave_end;
    // Within a host, and between the two.
    atomic_size_t operations[2], bytes[2], failures, deaths;
} * board;

static uint64_t job_seed;
static unsigned waves;
static double wave_seconds;

// The stages of a round, named by what they wait for.
enum stage { RESTING, PEER_READY, PEER_SENT, TRANSFERS, READ_BACK, LAST_ERRORS };

// A member's dealings with one life of another seat.
struct link {
    bool open;
    int seat;
    unsigned life, round;
    fi_addr_t address;
    enum stage stage;
    double round_start;
    struct transfer *marker, *addition, *pending[2 * MESSAGES + 3];
    size_t pending_count;
    // The peer's to write and add to.
    struct region region;
    struct fid_mr *sum_mr;
    uint64_t sum;
    // About the peer's sum.
    uint64_t added, addend, fetched;
};

static int my_seat;
static unsigned my_life;
static struct node *node;
static struct link links[SEATS];

static uint64_t identity(int seat, unsigned life) {
    return (uint64_t)life * SEATS + seat;
}

// Both ends draw the same for a slot of this round, in one direction.
static uint64_t draw(const struct link *link, bool outgoing, int slot) {
    uint64_t mine = identity(my_seat, my_life), theirs = identity(link->seat, link->life);
    uint64_t direction = outgoing ? mine << 32 | theirs : theirs << 32 | mine;
    return mix(mix(mix(job_seed + direction) + link->round) + slot);
}

static size_t size_from(uint64_t drawn) {
    uint64_t choice = mix(drawn);
    return drawn % 2 ? edge_sizes[choice % edge_size_count] : choice % (2 << mix(choice) % 17);
}

static void post_pending(struct link *link, struct op op) {
    CHECK(link->pending_count < COUNT(link->pending));
    link->pending[link->pending_count++] = post(node, op);
}

static void post_messages(struct link *link, enum verb verb, int first, int end) {
    static const uint64_t send_flags[] = {0, 0, FI_INJECT, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE};
    for (int slot = first; slot < end; slot++) {
        uint64_t drawn = draw(link, verb == SEND, slot);
        struct op op = {verb, .untagged = drawn >> 8 & 1, .peer = link->address, .tag = drawn,
                        .size = size_from(drawn)};
        op.form = random_below(INJECT);
        op.flags = verb == SEND ? send_flags[random_below(COUNT(send_flags))] : 0;
        if (!fits_its_form(op))
            op.flags = 0;
        post_pending(link, op);
    }
}

static void exchange_markers(struct link *link) {
    int slot = MESSAGES + (int)link->stage;
    link->marker = POST(node, RECEIVE, .peer = link->address, .tag = draw(link, false, slot));
    post_pending(link, (struct op){SEND, .peer = link->address, .tag = draw(link, true, slot)});
}

// Every life has keys of its own, so that a dead peer's last write cannot land on its successor's.
static uint64_t region_key(int seat, unsigned life) {
    return 2 * identity(seat, life);
}

static void post_rma(struct link *link, enum verb verb) {
    uint64_t drawn = draw(link, true, -1);
    post_pending(link,
                 (struct op){verb, VECTOR, .peer = link->address, .seed = drawn, .size = size_from(drawn),
                             .key = region_key(my_seat, my_life), .offset = drawn % (REGION_SIZE / 4),
                             .flags = verb == WRITE ? FI_DELIVERY_COMPLETE : 0});
}

static void post_addition(struct link *link) {
    link->addend = random_below(UINT64_MAX);
    link->addition = new_call();
    OK(fi_fetch_atomic(node->ep, &link->addend, 1, NULL, &link->fetched, NULL, link->address, 0,
                       region_key(my_seat, my_life) + 1, FI_UINT64, FI_SUM, link->addition));
}

// Counts a completed operation. An error is in order only if the peer was killed.
static bool succeeded(const struct link *link, const struct transfer *transfer, size_t size) {
    int error = transfer->entry.cq.err;
    if (error) {
        if (board->seats[link->seat].doomed_life < link->life)
            fail("an operation with a live peer failed: %s", transfer->entry.explanation);
        CHECK(error == FI_ECONNRESET || error == FI_EHOSTUNREACH);
        board->failures++;
        return false;
    }
    bool is_remote = link->seat % HOSTS != rank;
    board->operations[is_remote]++;
    // A message's bytes count once, where they are checked.
    board->bytes[is_remote] += size;
    return true;
}

static bool settle(const struct link *link, struct transfer *transfer) {
    bool is_good = succeeded(link, transfer, transfer->op.verb == SEND ? 0 : transfer->op.size);
    if (is_good)
        finish(node, transfer);
    else
        release(transfer);
    return is_good;
}

static void settle_addition(struct link *link) {
    if (succeeded(link, link->addition, sizeof link->addend))
        CHECK_EQ(link->fetched, link->added);
    link->added += link->addend;
    release(link->addition);
}

// Returns whether nothing is pending any more.
static bool settle_pending(struct link *link) {
    while (link->pending_count > 0 && link->pending[link->pending_count - 1]->done)
        settle(link, link->pending[--link->pending_count]);
    return link->pending_count == 0;
}

static void open_link(struct link *link, int seat) {
    struct seat *theirs = &board->seats[seat];
    unsigned life = theirs->life;
    char name[NAME_SIZE];
    memcpy(name, theirs->names[life % 2], NAME_SIZE);
    if (life == link->life || life != theirs->life)
        return;
    *link = (struct link){.open = true, .seat = seat, .life = life};
    CHECK_EQ(fi_av_insert(node->av, name, 1, &link->address, 0, NULL), 1);
    uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE, key = region_key(seat, life);
    link->region = region_open(node, REGION_SIZE, access, key);
    OK(fi_mr_reg(node->domain, &link->sum, sizeof link->sum, access, 0, key + 1, 0, &link->sum_mr, NULL));
    board->seats[my_seat].met[seat] = life;
}

static void close_link(struct link *link) {
    OK(fi_av_remove(node->av, &link->address, 1, 0));
    OK(fi_close(&link->sum_mr->fid));
    region_close(link->region);
    link->open = false;
}

static bool is_in_burst(void) {
    return (uint64_t)(now() * 1000) % PERIOD_MS < BURST_MS;
}

// Between survivors only.
static bool is_behind(const struct link *link) {
    return board->seats[link->seat].rounds[my_seat] > link->round;
}

// The markers make half of the messages expected and half unexpected. Rounds go on with a dead peer until
// one's first marker fails, so that all it had sent is received. Returns whether a stage ended.
static bool advance(struct link *link, bool calming) {
    switch (link->stage) {
    case RESTING:
        if (calming && link->seat < SURVIVORS ? !is_behind(link) : !is_in_burst())
            return false;
        board->seats[my_seat].rounds[link->seat] = ++link->round;
        link->round_start = now();
        post_messages(link, RECEIVE, 0, MESSAGES / 2);
        exchange_markers(link);
        break;
    case PEER_READY:
        if (!link->marker->done)
            return false;
        if (!settle(link, link->marker)) {
            link->stage = LAST_ERRORS;
            return true;
        }
        post_rma(link, WRITE);
        post_messages(link, SEND, 0, MESSAGES);
        post_addition(link);
        exchange_markers(link);
        break;
    case PEER_SENT:
        if (!link->marker->done)
            return false;
        settle(link, link->marker);
        post_messages(link, RECEIVE, MESSAGES / 2, MESSAGES);
        break;
    case TRANSFERS:
        if (!settle_pending(link) || !link->addition->done)
            return false;
        settle_addition(link);
        post_rma(link, READ);
        break;
    case READ_BACK:
    case LAST_ERRORS:
        if (!settle_pending(link))
            return false;
        if (link->stage == LAST_ERRORS)
            close_link(link);
        break;
    }
    link->stage = link->stage >= READ_BACK ? RESTING : link->stage + 1;
    return true;
}

static void sleep_for_entries(void) {
    struct entry entry = {0};
    ssize_t result = fi_cq_sreadfrom(node->cq, &entry.cq, 1, &entry.source, NULL, NAP_MS);
    if (result == 1) {
        struct transfer *transfer = entry.cq.op_context;
        CHECK(transfer && !transfer->done);
        transfer->entry = entry;
        transfer->done = true;
    } else {
        CHECK(result == -FI_EAGAIN || result == -FI_EAVAIL);
    }
    while (collect(node))
        continue;
}

static void serve_links(bool calming) {
    sleep_for_entries();
    for (int seat = 0; seat < SEATS; seat++) {
        struct link *link = &links[seat];
        if (!link->open && seat != my_seat)
            open_link(link, seat);
        note("seat %d life %u with seat %d life %u, from round %u stage %d", my_seat, my_life, seat,
             link->life, link->round, link->stage);
        while (link->open && advance(link, calming))
            continue;
        if (link->stage != RESTING && now() > link->round_start + STALL_SECONDS)
            fail("stalled with a %s peer", board->seats[seat].doomed_life < link->life ? "live" : "dead");
    }
}

static void take_seat(void) {
    struct seat *mine = &board->seats[my_seat];
    my_life = mine->life + 1;
    seed_random(job_seed + identity(my_seat, my_life));
    node = OPEN(.with_caps = FI_ATOMIC | FI_SOURCE, .wait_obj = FI_WAIT_UNSPEC);
    size_t length = NAME_SIZE;
    OK(fi_getname(&node->ep->fid, mine->names[my_life % 2], &length));
    mine->life = my_life;
}

// Otherwise a survivor would keep, for good, a message from a peer that it never heard of.
static bool is_known_to_survivors(void) {
    for (int seat = 0; seat < SURVIVORS; seat++)
        if (board->seats[seat].met[my_seat] != my_life)
            return false;
    return true;
}

static void be_mortal(void) {
    struct seat *mine = &board->seats[my_seat];
    unsigned wave = board->wave;
    if (now() > board->wave_end) {
        mine->waves_sat_out = wave + 1;
        WHILE_WAITING (board->wave == wave)
            sleep_for(NAP_MS * 1e-3);
        if (board->wave == waves)
            return;
    }
    take_seat();
    // Some lives are so short that they end during first contact.
    double end = now() + 1e-3 * (double)random_below(LONGEST_LIFE_MS >> 3 * random_below(3));
    while ((now() < end && now() < board->wave_end) || !is_in_burst() || !is_known_to_survivors())
        serve_links(false);
    mine->doomed_life = my_life;
    die_after(1e-6 * (double)random_below(20000));
    for (;;)
        serve_links(false);
}

static bool is_calm(unsigned wave) {
    for (int seat = 0; seat < SEATS; seat++) {
        const struct link *link = &links[seat];
        bool is_busy = seat < SURVIVORS ? link->open && (link->stage != RESTING || is_behind(link))
                                        : link->open || board->seats[seat].waves_sat_out <= wave;
        if (is_busy)
            return false;
    }
    return true;
}

struct footprint {
    size_t allocated, resident, descriptors, mappings;
};

static struct footprint measure(unsigned wave) {
    malloc_trim(0);
    struct footprint found = {allocated_bytes(), resident_data_bytes(), open_descriptors(),
                              count_lines("/proc/self/maps", "")};
    printf("wave %u, survivor %d: %zu KiB allocated, %zu KiB resident, %zu descriptors, %zu mappings\n", wave,
           my_seat, found.allocated / KIB, found.resident / KIB, found.descriptors, found.mappings);
    return found;
}

// The slack is for lanes that are first touched late, and for malloc's own cache and mappings.
static void check_flat(struct footprint first, struct footprint last) {
    note("survivor %d", my_seat);
    CHECK(last.allocated < first.allocated + 256 * KIB);
    CHECK(last.resident < first.resident + 4 * MIB);
    CHECK(last.descriptors <= first.descriptors);
    CHECK(last.mappings <= first.mappings + 4);
}

static void begin_wave(unsigned wave) {
    board->calming = board->measured = 0;
    board->wave_end = now() + wave_seconds;
    board->wave = wave;
}

static void be_survivor(void) {
    take_seat();
    struct footprint first = {0}, last = {0};
    for (unsigned wave = 0; wave < waves; wave++) {
        while (now() < board->wave_end)
            serve_links(false);
        board->calming++;
        WHILE_WAITING (board->calming < SURVIVORS || !is_calm(wave))
            serve_links(true);
        last = measure(wave);
        if (wave == 0)
            first = last;
        if (++board->measured == SURVIVORS)
            begin_wave(wave + 1);
        WHILE_WAITING (board->wave == wave)
            sleep_for_entries();
    }
    check_flat(first, last);
    for (int seat = 0; seat < SURVIVORS; seat++)
        if (links[seat].open)
            close_link(&links[seat]);
    node_close(node);
}

static pid_t launch(int seat) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child != 0)
        return child;
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    my_seat = seat;
    (seat < SURVIVORS ? be_survivor : be_mortal)();
    exit(EXIT_SUCCESS);
}

static void keep_seats_filled(void) {
    pid_t members[SEATS] = {0};
    for (int seat = rank; seat < SEATS; seat += HOSTS)
        members[seat] = launch(seat);
    int status;
    for (pid_t ended; (ended = wait(&status)) > 0;)
        for (int seat = rank; seat < SEATS; seat += HOSTS) {
            if (members[seat] != ended || status == 0)
                continue;
            note("seat %d", seat);
            CHECK_EQ(status, SIGKILL);
            CHECK(seat >= SURVIVORS && board->seats[seat].doomed_life == board->seats[seat].life);
            board->deaths++;
            members[seat] = launch(seat);
        }
}

static void plan_job(void) {
    const char *length = getenv("RSFAB_TEST_SECONDS"), *seed = getenv("RSFAB_TEST_SEED");
    unsigned seconds = length ? strtoul(length, NULL, 10) : USUAL_SECONDS;
    // The first wave is the warm-up.
    waves = 2 + seconds / WAVE_SECONDS;
    wave_seconds = (double)seconds / waves;
    set_patience(seconds + waves * STALL_SECONDS, NAP_MS * 1e-3);
    job_seed = random_below(UINT64_MAX);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    OK(setvbuf(stdout, NULL, _IOLBF, 0));
    printf("soak of %u s with RSFAB_TEST_SEED=%s\n", seconds, seed ? seed : "0");
}

SCENARIO(mixed_traffic_outlasts_loss_and_deaths, ON_TWO_HOSTS, .heavy = true, .path = "shm,udp",
         .prepare = plan_job, .may_warn = PEER_DIED "|" PEER_CLOSED "|" PEER_ABSENT) {
    lose_arrivals(LOSS);
    // At the usual one ICMP error a second, deaths would be noticed more slowly than they happen.
    configure_host("echo 0 > /proc/sys/net/ipv4/icmp_ratelimit");
    load_provider();
    if (rank == 0)
        begin_wave(0);
    barrier(NULL);
    keep_seats_filled();
    printf("host %d lost %zu packets\n", rank, filtered_packets());
    barrier(NULL);
    if (rank != 0)
        return;
    printf("within hosts: %zu operations, %zu MiB; between: %zu operations, %zu MiB\n", board->operations[0],
           board->bytes[0] / MIB, board->operations[1], board->bytes[1] / MIB);
    printf("%zu deaths failed %zu operations\n", board->deaths, board->failures);
    CHECK(board->operations[0] > 0 && board->operations[1] > 0 && board->deaths > 0);
}
