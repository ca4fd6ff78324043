from tests.recipe.conftest import project, write_recipe  # noqa: F401
