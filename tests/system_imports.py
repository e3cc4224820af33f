"""The functions that generated code may import, on each system."""

_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erfc exp2 expm1 floor fmod hypot lgamma log10 log1p
log2 pow rint sin sinh tan tgamma"""
_STANDARD = {"memcpy", "memmove", "memset", *(name + suffix for name in _MATH.split() for suffix in ("", "f"))}

_POSIX = """clock_gettime getentropy pthread_cond_destroy pthread_cond_init pthread_cond_signal pthread_cond_wait
pthread_create pthread_join pthread_mutex_destroy pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock pthread_self
pthread_sigmask sched_yield sigfillset"""
_OWN = {
    "linux": f"{_POSIX} madvise pthread_attr_destroy pthread_attr_getstack pthread_getattr_np sincos sincosf",
    "macos": f"{_POSIX} pthread_get_stackaddr_np pthread_get_stacksize_np",
    "windows": """CloseHandle CreateEventW CreateThread GetCurrentThreadStackLimits QueryPerformanceCounter
    QueryPerformanceFrequency SetEvent SwitchToThread WaitForSingleObject __chkstk rand_s""",
}

IMPORTS = {system: _STANDARD | set(names.split()) for system, names in _OWN.items()}
