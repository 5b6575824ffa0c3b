"""The registry of users' pooling and back-end modules.

A config names such a module by a key, never by an import path, so no config can cause an import. Saving a model
copies the source files of its modules into the checkpoint, whose copy of this file registers them.
"""

import hashlib
import inspect
import re
import sys

CUSTOM_MODULE_KEY_PATTERN = re.compile(r"(?P<class_name>\w+)-(?P<source_hash>[0-9a-f]{8})")
CUSTOM_MODULES: dict[str, type] = {}


def register_module(module_class: type) -> str:
    """Make a pooling or back-end class available to configs in this process.

    Args:
        module_class: A `torch.nn.Module` subclass defined at the top level of an importable file.

    Returns:
        The value for the config's `pooling` or `backend`: the class name and a hash of its source file.

    Raises:
        ValueError: If the class is nested, or defined in a script or notebook, so that a checkpoint cannot import it.
    """
    name = module_class.__qualname__
    if module_class.__module__ == "__main__" or not name.isidentifier():
        raise ValueError(
            f"{name} must be defined at the top level of an importable module, which the checkpoint copies"
        )
    source = inspect.getsource(sys.modules[module_class.__module__])
    key = f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    CUSTOM_MODULES[key] = module_class
    return key


def get_custom_module(key: str) -> type:
    """Return the class that was registered as `key`.

    Raises:
        ValueError: If there is none in this process.
    """
    if key not in CUSTOM_MODULES:
        raise ValueError(f"the model uses the custom module {key}; read its code, then pass --trust-remote-code")
    return CUSTOM_MODULES[key]
