"""Every way in which one task can signal or join another."""

import asyncio
import contextlib

import anyio

CHANNELS = {}
"""Context managers that give the sender's `prepare` and `send`, and the other's `receive`."""
JOINS = {}
"""`await join(functions, turns)` runs each as a task, lets the loop turn, and joins them all."""


async def nothing():
    pass


def awaitable(function, *args):
    async def call():
        function(*args)

    return call


def channel(function):
    @contextlib.asynccontextmanager
    async def opened():
        with contextlib.ExitStack() as stack:
            *prepare, send, receive = function(asyncio.get_running_loop(), stack)
            yield (*(prepare or [nothing]), send, receive)

    CHANNELS[function.__name__] = opened
    return function


def add(name, function):
    function.__name__ = name
    channel(function)


async def outcome(future):
    with contextlib.suppress(KeyError):
        await future


def add_future(name, settle, receive=outcome):
    def make(loop, stack):
        future = loop.create_future()
        return awaitable(settle, loop, future), lambda: receive(future)

    add(name, make)


def set_now(loop, future):
    future.set_result(None)


add_future("future", set_now)
add_future("failed future", lambda loop, f: f.set_exception(KeyError()))
add_future("shield", set_now, asyncio.shield)
add_future("wait_for", set_now, lambda f: asyncio.wait_for(f, 60))
add_future("wait", set_now, lambda f: asyncio.wait([f]))
add_future("call_soon", lambda loop, f: loop.call_soon(loop.call_soon, f.set_result, None))
add_future("call_later", lambda loop, f: loop.call_later(0.001, f.set_result, None))
add_future("call_at", lambda loop, f: loop.call_at(loop.time() + 0.001, f.set_result, None))
add_future("call_soon_threadsafe", lambda loop, f: loop.call_soon_threadsafe(f.set_result, None))


class WrappingQueue(asyncio.Queue):
    def _get(self):
        return [super()._get()]


def add_queue(cls):
    def make(loop, stack):
        queue = cls()
        return lambda: queue.put(1.5), queue.get

    add(cls.__name__, make)


def add_event(name, cls):
    def make(loop, stack):
        event = cls()
        return awaitable(event.set), event.wait

    add(name, make)


def add_lock(name, cls):
    def make(loop, stack):
        lock = cls()

        async def receive():
            async with lock:
                pass

        return lock.acquire, awaitable(lock.release), receive

    add(name, make)


def add_condition(name, cls):
    def make(loop, stack):
        condition, sent = cls(), []

        async def send():
            async with condition:
                sent.append(True)
                condition.notify()

        async def receive():
            async with condition:
                while not sent:
                    await condition.wait()

        return send, receive

    add(name, make)


for queue_class in (asyncio.Queue, asyncio.LifoQueue, asyncio.PriorityQueue, WrappingQueue):
    add_queue(queue_class)
for library in (asyncio, anyio):
    add_event(f"{library.__name__}.Event", library.Event)
    add_lock(f"{library.__name__}.Lock", library.Lock)
    add_lock(f"{library.__name__}.Semaphore", lambda library=library: library.Semaphore(1))
    add_condition(f"{library.__name__}.Condition", library.Condition)
add_lock("BoundedSemaphore", asyncio.BoundedSemaphore)
add_lock("CapacityLimiter", lambda: anyio.CapacityLimiter(1))


@channel
def barrier(loop, stack):
    both = asyncio.Barrier(2)
    return both.wait, both.wait


@channel
def queue_join(loop, stack):
    queue = asyncio.Queue()
    queue.put_nowait(None)
    return awaitable(queue.task_done), queue.join


@channel
def memory_stream(loop, stack):
    sender, receiver = map(stack.enter_context, anyio.create_memory_object_stream(1))
    return lambda: sender.send(1.5), receiver.receive


def join(function):
    JOINS[function.__name__] = function
    return function


async def pause(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


async def ended(awaitable):
    try:
        await awaitable
    except (asyncio.CancelledError, KeyError):
        if asyncio.current_task().cancelling():
            raise


async def started(functions, turns):
    tasks = [asyncio.create_task(function()) for function in functions]
    await pause(turns)
    return tasks


@join
async def one_by_one(functions, turns):
    for task in await started(functions, turns):
        await ended(task)


@join
async def gather(functions, turns):
    await asyncio.gather(*await started(functions, turns), return_exceptions=True)


@join
async def wait(functions, turns):
    await asyncio.wait(await started(functions, turns))


@join
async def as_completed(functions, turns):
    for next_one in asyncio.as_completed(await started(functions, turns)):
        await ended(next_one)


@join
async def by_another_task(functions, turns):
    await asyncio.create_task(wait_for_all(await started(functions, turns)))


async def wait_for_all(tasks):
    await asyncio.wait(tasks)


@join
async def task_group(functions, turns):
    try:
        async with asyncio.TaskGroup() as group:
            for function in functions:
                group.create_task(function())
            await pause(turns)
    except* KeyError:
        pass


@join
async def anyio_task_group(functions, turns):
    async def shielded(function):
        # Else the first to end would cancel the rest before they have queued anything.
        with anyio.CancelScope(shield=True):
            await function()

    try:
        async with anyio.create_task_group() as group:
            for function in functions:
                group.start_soon(shielded, function)
            await pause(turns)
    except* KeyError:
        pass
