/* The CPU back end's routing plans, which routing.c puts in its table. */
#ifndef TE_CPU_ROUTING_H
#define TE_CPU_ROUTING_H

#include "core/routing_map.h"
#include "cpu/cpu.h"

te_status te_cpu_route(const te_context *context, const te_route_args *args);
te_status te_cpu_order_chunks(const te_context *context, const te_chunk_args *args);

#endif
