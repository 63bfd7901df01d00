#include "cuda/attention/cudnn.h"

#include <dlfcn.h>
#include <pthread.h>

/* Before 9.18, the ragged backward on Hopper reads workspace that it has not written. */
enum { OLDEST_VERSION = 91900, MOST_CONFIGS = 8, STATUS_NOT_SUPPORTED = 3000 };

static te_cudnn library;
static bool is_loaded;

static void load_library(void) {
  void *opened = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
  size_t (*version)(void) = NULL;
  if (opened) *(void **)&version = dlsym(opened, "cudnnGetVersion");
  if (!version || version() < OLDEST_VERSION) return;
#define TE_LOAD(name) (*(void **)&library.name = dlsym(opened, "cudnn" #name))
  is_loaded = TE_LOAD(Create) && TE_LOAD(SetStream) && TE_LOAD(BackendCreateDescriptor) &&
              TE_LOAD(BackendDestroyDescriptor) && TE_LOAD(BackendSetAttribute) &&
              TE_LOAD(BackendGetAttribute) && TE_LOAD(BackendFinalize) && TE_LOAD(BackendExecute);
#undef TE_LOAD
}

const te_cudnn *te_cudnn_library(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_library);
  return is_loaded ? &library : NULL;
}

te_descriptor te_cudnn_describe(int *error, int kind, const te_attribute *attributes, size_t count) {
  te_descriptor made = NULL;
  if (!*error) *error = library.BackendCreateDescriptor(kind, &made);
  for (const te_attribute *a = attributes; a < attributes + count && !*error; a++) {
    if (a->count) *error = library.BackendSetAttribute(made, a->name, a->type, a->count, a->values);
  }
  if (!*error) *error = library.BackendFinalize(made);
  if (*error && made) library.BackendDestroyDescriptor(made);
  return *error ? NULL : made;
}

te_descriptor te_cudnn_plan(int *error, void *handle, const te_descriptor *operations, int64_t count) {
  te_descriptor graph = TE_DESCRIBE(error, GRAPH, {GRAPH_OPS, TYPE_DESCRIPTOR, count, operations},
                                    {GRAPH_HANDLE, TYPE_HANDLE, 1, &handle});
  te_descriptor heuristic = TE_DESCRIBE(error, HEURISTIC, TE_LINK(HEURISTIC_GRAPH, graph),
                                        {HEURISTIC_MODE, TYPE_HEUR_MODE, 1, &(int){HEUR_MODE_A}});
  te_descriptor configs[MOST_CONFIGS];
  int64_t offered = 0;
  for (int i = 0; i < MOST_CONFIGS && !*error; i++)
    *error = library.BackendCreateDescriptor(ENGINE_CONFIG, &configs[i]);
  if (!*error) {
    *error = library.BackendGetAttribute(heuristic, HEURISTIC_RESULTS, TYPE_DESCRIPTOR, MOST_CONFIGS,
                                         &offered, configs);
  }
  if (*error) return NULL;
  te_descriptor plan = NULL;
  *error = STATUS_NOT_SUPPORTED;
  for (int i = 0; i < offered && i < MOST_CONFIGS && !plan; i++) {
    *error = 0;
    plan = TE_DESCRIBE(error, PLAN, TE_LINK(PLAN_CONFIG, configs[i]), {PLAN_HANDLE, TYPE_HANDLE, 1, &handle});
  }
  return plan;
}
