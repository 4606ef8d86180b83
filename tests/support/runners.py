from quantizer.runtimes.engines import Runtime


def open_runner(model, entry, engine="reference", threads=None):
    return Runtime(engine, threads).load(model)[entry.signature]
