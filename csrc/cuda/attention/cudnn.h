/* The part of cuDNN 9's back-end API that attention needs. Its ABI is stated here, so that a build needs no
 * cuDNN. At run time it is the copy that the process already holds, which is torch's. */
#ifndef TE_CUDA_ATTENTION_CUDNN_H
#define TE_CUDA_ATTENTION_CUDNN_H

#include "cuda/common/device.h"

/* clang-format off */
enum { DATA_FLOAT = 0, DATA_HALF = 2, DATA_INT32 = 4, DATA_BFLOAT16 = 9, DATA_INT64 = 10, DATA_BOOLEAN = 11 };
enum { TYPE_HANDLE = 0, TYPE_DATA_TYPE = 1, TYPE_BOOLEAN = 2, TYPE_INT64 = 3, TYPE_FLOAT = 4, TYPE_VOID_PTR = 6,
       TYPE_HEUR_MODE = 8, TYPE_POINTWISE_MODE = 14, TYPE_DESCRIPTOR = 15, TYPE_REDUCTION_OPERATOR = 18 };
enum { ADD = 0, MUL = 1, DIV = 6, SUB = 9, EXP = 13, LOG = 15, IDENTITY = 21, CMP_GT = 302, CMP_GE = 303,
       CMP_LT = 304, LOGICAL_AND = 400, GEN_INDEX = 501, BINARY_SELECT = 601 };
enum { REDUCE_ADD = 0, REDUCE_MAX = 3, HEUR_MODE_A = 3 };

/* Each kind of descriptor, and then its attributes. */
enum { TENSOR = 17, TENSOR_ALIGNMENT = 900, TENSOR_TYPE, TENSOR_SIZES, TENSOR_STRIDES, TENSOR_ID = 906,
       TENSOR_IS_VIRTUAL, TENSOR_IS_BY_VALUE, TENSOR_OFFSETS = 913 };
enum { POINTWISE = 0, POINTWISE_MODE = 0, POINTWISE_TYPE, POINTWISE_AXIS = 9 };
enum { POINTWISE_OP = 13, POINTWISE_FORM = 750, POINTWISE_X, POINTWISE_B, POINTWISE_Y, POINTWISE_ALPHA1,
       POINTWISE_ALPHA2, POINTWISE_T = 758 };
enum { MATMUL = 18, MATMUL_TYPE = 1500 };
enum { MATMUL_OP = 19, MATMUL_A = 1520, MATMUL_B, MATMUL_C, MATMUL_FORM, MATMUL_M = 1525, MATMUL_N, MATMUL_K };
enum { REDUCTION = 21, REDUCTION_OPERATOR = 1600, REDUCTION_TYPE };
enum { REDUCTION_OP = 22, REDUCTION_X = 1610, REDUCTION_Y, REDUCTION_FORM };
enum { RESHAPE_OP = 31, RESHAPE_X = 2200, RESHAPE_Y };
enum { GRAPH = 15, GRAPH_HANDLE = 800, GRAPH_OPS };
enum { HEURISTIC = 4, HEURISTIC_MODE = 200, HEURISTIC_GRAPH, HEURISTIC_RESULTS, ENGINE_CONFIG = 3 };
enum { PLAN = 5, PLAN_HANDLE = 400, PLAN_CONFIG, PLAN_WORKSPACE };
enum { PACK = 16, PACK_IDS = 1000, PACK_POINTERS, PACK_WORKSPACE = 1003 };
/* clang-format on */

typedef struct te_opaque_descriptor *te_descriptor;

/* Each returns 0 on success. */
typedef struct {
  int (*Create)(void **handle);
  int (*SetStream)(void *handle, void *stream);
  int (*BackendCreateDescriptor)(int kind, te_descriptor *);
  int (*BackendDestroyDescriptor)(te_descriptor);
  int (*BackendSetAttribute)(te_descriptor, int name, int type, int64_t count, const void *values);
  int (*BackendGetAttribute)(te_descriptor, int name, int type, int64_t room, int64_t *count, void *values);
  int (*BackendFinalize)(te_descriptor);
  int (*BackendExecute)(void *handle, te_descriptor plan, te_descriptor pack);
} te_cudnn;

/* NULL unless the process holds cuDNN 9.19 or a later 9. */
const te_cudnn *te_cudnn_library(void);

typedef struct {
  int name, type;
  int64_t count; /* With 0, the attribute stays unset. */
  const void *values;
} te_attribute;

/* A finalized descriptor. Once `*error` is set, by this call or an earlier one, it returns NULL. */
te_descriptor te_cudnn_describe(int *error, int kind, const te_attribute *attributes, size_t count);

#define TE_DESCRIBE(error, kind, ...)                           \
  te_cudnn_describe(error, kind, (te_attribute[]){__VA_ARGS__}, \
                    sizeof((te_attribute[]){__VA_ARGS__}) / sizeof(te_attribute))

/* An attribute that is another descriptor, unless that is NULL. */
#define TE_LINK(name, descriptor) \
  { name, TYPE_DESCRIPTOR, (descriptor) != NULL, &(descriptor) }

/* The first plan that cuDNN's heuristic offers for these operations and that compiles. */
te_descriptor te_cudnn_plan(int *error, void *handle, const te_descriptor *operations, int64_t count);

#endif
