#include "cuda/gemm/cublaslt/library.h"

#include <dlfcn.h>
#include <pthread.h>

static te_cublaslt library;

/* A copy that the process already holds comes first. */
static void *open_library(void) {
  static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12"};
  void *opened = NULL;
  for (int attempt = 0; attempt < 4 && !opened; attempt++) {
    opened = dlopen(names[attempt % 2], attempt < 2 ? RTLD_LAZY | RTLD_NOLOAD : RTLD_LAZY);
  }
  return opened;
}

static void load_library(void) {
  void *opened = open_library();
  if (!opened) return;
  bool complete = true;
#define TE_LOAD(name) complete &= (*(void **)&library.name = dlsym(opened, "cublasLt" #name)) != NULL;
  TE_CUBLASLT_FUNCTIONS(TE_LOAD)
#undef TE_LOAD
  if (complete) library.version = library.GetVersion();
}

const te_cublaslt *te_cublaslt_library(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_library);
  return library.version ? &library : NULL;
}

te_status te_cublaslt_check(cublasStatus_t status, const char *action) {
  if (status == CUBLAS_STATUS_SUCCESS) return te_ok();
  return TE_FAIL(status == CUBLAS_STATUS_NOT_SUPPORTED ? TE_UNSUPPORTED : TE_DEVICE_ERROR,
                 "cuBLASLt failed in %s: %s", action, library.GetStatusName(status));
}

te_status te_cublaslt_handle(const te_context *context, cublasLtHandle_t *handle) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static cublasLtHandle_t handles[TE_MAX_DEVICES];
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  pthread_mutex_lock(&lock);
  if (!handles[context->device]) status = library.Create(&handles[context->device]);
  *handle = handles[context->device];
  pthread_mutex_unlock(&lock);
  return te_cublaslt_check(status, "cublasLtCreate");
}
