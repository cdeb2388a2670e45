from tests.support.driver.stand_in import container, driver, new_container, nvml, state_folder, worker  # noqa: F401
