"""The first process in the sandbox, which gets this file as text. It sets the limits, and runs the job from stdin."""

import marshal
import os
import resource
import sys

STACK_BYTES = 120 * 2**20  # Linux leaves the stack 128 MB to grow into


def main() -> None:
    limits, report, name, sources, tests, token, packages = marshal.loads(sys.stdin.buffer.read())
    for limit, value in limits:
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (value if hard < 0 else min(value, hard),) * 2)
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]  # solutions recurse deeply, and may raise it themselves
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES if hard < 0 else min(STACK_BYTES, hard), hard))
    os.dup2(os.open("/dev/stdin", os.O_RDONLY), 0)
    os.write(report, b"started ")
    if child := os.fork():  # when this process ends, the kernel ends all others in the sandbox
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)

    import site

    site.setquit()  # exit() and quit()
    sys.path.append(packages)
    sys.set_int_max_str_digits(0)
    module = sys.modules[name] = type(sys)(name)
    checks = [compile(source, "tests", "exec") for source in tests]
    for source in sources:
        exec(compile(source, "response", "exec"), vars(module))
    if tests:
        names = vars(module) | {"__name__": "__main__"}
        for check in checks:
            exec(check, names)
        sys.stdout.flush()
        os.write(report, token)  # no exit code or output proves that the tests ran to their end
        os._exit(0)


if __name__ == "__main__":
    main()
