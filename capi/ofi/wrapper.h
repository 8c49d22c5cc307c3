#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

/* Later headers put these fields in anonymous unions, which changes their Rust names but not their places. */
enum {
    RSFAB_DATA_PROGRESS_OFFSET = offsetof(struct fi_domain_attr, data_progress),
    RSFAB_MR_IOV_OFFSET = offsetof(struct fi_mr_attr, mr_iov),
};
