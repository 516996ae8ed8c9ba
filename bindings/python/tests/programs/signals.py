"""Ctrl-C at every point of a call, one after another, with no timer.

A trace function makes the signal pending just before the nth bytecode, and the interpreter takes it
where it really would.
"""

import _thread
import itertools
import signal
import sys


class _Keyboard:
    # A subscript, unlike a call, is no place at which the interpreter looks for signals.
    __getitem__ = staticmethod(_thread.interrupt_main)


class Press:
    """Calls a function with Ctrl-C pressed at one step. It keeps the traceback."""

    def __init__(self, step, spared):
        self.left, self.spared = step, spared
        self.caught, self.was_caught = None, False

    def forget(self):
        self.caught = None

    def __call__(self, function, *arguments):
        handler, hook = signal.signal(signal.SIGINT, self._handle), sys.unraisablehook
        # In a finalizer, the interpreter reports the exception and goes on.
        sys.unraisablehook = lambda it: it.exc_type is KeyboardInterrupt or hook(it)
        try:
            # 3.12 traces opcodes only if some frame has asked before tracing starts.
            sys._getframe().f_trace_opcodes = True
            sys.settrace(self._trace)
            try:
                function(*arguments)
            finally:
                sys.settrace(None)
        except KeyboardInterrupt as error:
            self.caught, self.was_caught = error, True
        finally:
            signal.signal(signal.SIGINT, handler)
            sys.unraisablehook = hook

    def _trace(self, frame, event, _, keyboard=_Keyboard()):  # noqa: B008
        if not self._is_spared(frame):
            frame.f_trace_opcodes = True
            self.left -= event == "opcode"
            if self.left < 0:
                sys.settrace(None)
                keyboard[signal.SIGINT]
            return self._trace

    def _handle(self, _, frame):
        if not self._is_spared(frame):
            raise KeyboardInterrupt

    def _is_spared(self, frame):
        return any(it in frame.f_code.co_filename for it in self.spared)


def everywhere(spared=()):
    """Yields a `Press` for each step, until a call ends first. `spared` files get no signal."""
    caught = 0
    for step in itertools.count():
        yield (press := Press(step, spared))
        caught += press.was_caught
        press.forget()
        if press.left >= 0:
            break
    assert caught > 0, "no signal came through"
